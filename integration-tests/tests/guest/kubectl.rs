//! `kubectl temper` under real kubectl, RBAC, API server and kubelet: `make test-kubernetes`.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use temper_rig::{Cluster, Guest, artifact, eventually};

use crate::support::{expect_output, note};

fn create_pod(
    cluster: &Cluster,
    (namespace, name): (&str, &str),
    cpu: &str,
    load: &str,
) -> Result<()> {
    cluster.kubectl(&format!("create namespace {namespace}"))?;
    let container = json!({
        "name": "main", "image": "localhost/rig:1", "command": ["/usr/local/bin/load"],
        "args": Vec::from_iter(load.split(' ')), "resources": {"requests": {"cpu": cpu}},
        "volumeMounts": [{"name": "usr", "mountPath": "/usr", "readOnly": true}, {"name": "load", "mountPath": "/run/load"}],
    });
    let spec = json!({
        "hostNetwork": true, "automountServiceAccountToken": false, "containers": [container],
        "volumes": [{"name": "usr", "hostPath": {"path": "/usr"}}, {"name": "load", "hostPath": {"path": "/run/load"}}],
    });
    let metadata = json!({"namespace": namespace, "name": name});
    let pod = cluster
        .file(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}))?;
    eventually(|| cluster.kubectl(&format!("create -f {pod}"))).map(drop)
}

pub fn the_worst_neighbour_is_named_to_those_who_may_know(guest: &Guest) -> Result<()> {
    guest.upload(&artifact(".oci.tar")?, "/tmp/image.tar")?;
    guest.sh("ctr -n k8s.io images import /tmp/image.tar; rm -rf /tmp/image.tar /run/temper")?;
    let cluster = Cluster::start(guest)?;
    create_pod(&cluster, ("ml", "trainer"), "500m", "spin 2 --after /run/load/go")?;
    create_pod(&cluster, ("batch", "etl"), "500m", "spin 8 --after /run/load/go")?;
    cluster.kubectl("wait --for condition=Ready pods --all -A --timeout 4m")?;
    guest.start_spinners()?;

    // The emulator is far slower than a node, so the plugin needs a larger share of this full one.
    cluster.helm(
        "install temper packaging/chart -n kube-system --set config.mode=observe --wait --timeout 8m
         --set hostNetwork=true,resources.requests.cpu=500m",
    )?;
    let report = cluster.kubectl("temper report")?;
    note(&report);
    let has_row = |line: &str| line.starts_with("ml/trainer") && line.contains("batch/etl/main");
    ensure!(report.lines().any(has_row) && !report.contains("\nbatch/etl "), "{report}");
    for (line, wanted) in [
        ("temper status", "observe"),
        ("temper top guest", "batch/etl/main"),
        ("temper explain trainer -n ml", "the largest cause is batch/etl/main"),
    ] {
        let output = cluster.kubectl(line)?;
        note(&output);
        ensure!(output.contains(wanted), "`kubectl {line}` lacks {wanted:?}");
    }
    a_tenant_sees_only_its_own(&cluster)?;
    a_trial_runs_in_the_plugins_pod(guest)
}

fn a_tenant_sees_only_its_own(cluster: &Cluster) -> Result<()> {
    cluster.kubectl("-n ml create serviceaccount tenant")?;
    cluster.kubectl("-n ml create role reader --verb get,list --resource pods,events")?;
    cluster.kubectl("-n ml create rolebinding reader --role reader --serviceaccount ml:tenant")?;
    let token = cluster.kubectl("-n ml create token tenant")?;
    cluster.kubectl(&format!("config set-credentials tenant --token {token}"))?;
    cluster.kubectl("config set-context tenant --cluster rig --user tenant --namespace ml")?;
    let as_tenant = |line: &str| cluster.kubectl(&format!("temper {line} --context tenant"));
    let expect_hidden = |output: String| {
        note(&output);
        let is_hidden = output.contains("a pod in another namespace");
        ensure!(is_hidden && !output.contains("batch") && !output.contains("etl"), "{output}");
        Ok(())
    };

    let refusal = as_tenant("report").err().map(|error| format!("{error:#}")).unwrap_or_default();
    ensure!(refusal.contains("you may not list pods in kube-system"), "{refusal}");
    cluster.await_output("-n ml get events", "waits-for-neighbours")?;
    expect_hidden(as_tenant("explain trainer")?)?;

    // These are the commands of docs/cluster.md.
    cluster.kubectl(
        "-n kube-system create role temper-reader --verb get,list --resource pods,pods/proxy",
    )?;
    cluster.kubectl(
        "-n kube-system create rolebinding tenant --role temper-reader --serviceaccount ml:tenant",
    )?;
    expect_hidden(eventually(|| as_tenant("report"))?)?;
    let report: Value = serde_json::from_str(&as_tenant("report -o json")?)?;
    ensure!(report["pods"][0]["finding"]["cause"] == json!({"kind": "hidden"}), "{report}");
    Ok(())
}

/// The image has no shell and cannot be written to. This goes as far as the plugin's refusal, which
/// comes after the metric has been read.
fn a_trial_runs_in_the_plugins_pod(guest: &Guest) -> Result<()> {
    let exec = r#"ctr -n k8s.io tasks exec --exec-id trial $(ctr -n k8s.io containers ls -q 'labels."io.kubernetes.container.name"==temper')"#;
    let metric = "--metric temper_ready --from http://127.0.0.1:9477/metrics";
    for command in ["trial trainer --tier high", "profile refine trainer --try onnx"] {
        let line = format!("{exec} /usr/bin/temper {command} {metric} 2>&1 || true");
        expect_output(guest, &line, "nothing is enforced in mode observe")?;
    }
    Ok(())
}
