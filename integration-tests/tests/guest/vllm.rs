//! Real vLLM, with a timed wait for its forward pass. This is `make test-vllm`.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde_json::Value;
use temper_rig::{ContainerSpec, Guest};

use crate::support::{expect_cpus, note};

/// The model's nine attention heads cannot be divided between two workers.
const SERVE: &str = r#"/usr/local/vllm/bin/python /usr/local/vllm/serve.py serve /usr/local/vllm/model
    --host 127.0.0.1 --enforce-eager --tensor-parallel-size 2
    --hf-overrides {"num_attention_heads":8,"num_key_value_heads":2}"#;
const ENVIRONMENT: [(&str, &str); 6] = [
    ("RESTART", "1"),
    ("HF_HUB_OFFLINE", "1"),
    ("VLLM_NO_USAGE_STATS", "1"),
    ("VLLM_HOST_IP", "127.0.0.1"),
    ("GLOO_SOCKET_IFNAME", "lo"),
    ("VLLM_CACHE_ROOT", "/tmp/cache"),
];

/// Waits until the server answers, and returns what `explain` then says of its threads.
fn threads_once_serving(guest: &Guest, cgroup: &str) -> Result<Vec<Value>> {
    guest.sh(&format!(
        r#"until busybox wget -qO- --header 'Content-Type: application/json' \
             --post-data '{{"prompt": "Hello", "max_tokens": 8}}' 127.0.0.1:8000/v1/completions; do
             grep -q . {cgroup}/cgroup.procs && ! grep -h Traceback /var/log/pods/*.log ||
               {{ tail -n 60 /var/log/pods/*.log >&2; exit 1; }}
             sleep 2
           done 2> >(grep -v wget >&2)"#
    ))?;
    // The first request starts the tokenizers. A debug build under emulation uses up the classifier's
    // CPU budget, so its next round can be as late as its longest pause.
    guest.sh("sleep 31")?;
    Ok(serde_json::from_value(guest.explain("llm", 1)?["threads"].take())?)
}

/// Checks each process's class, and returns the workers' PIDs.
fn check_classes(guest: &Guest, cgroup: &str) -> Result<BTreeSet<String>> {
    let threads = threads_once_serving(guest, cgroup)?;
    let pids = guest.sh(&format!("cat {cgroup}/cgroup.procs"))?;
    let (mut seen, mut seats, mut workers) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
    for thread in &threads {
        let [name, class] = ["name", "class"].map(|key| thread[key].as_str().unwrap_or("plain"));
        let is_main = pids.lines().any(|pid| pid.parse().ok() == thread["tid"].as_u64());
        let expected = match (name, is_main) {
            ("VLLM::EngineCor" | "VLLM::Worker_TP", true) => "exclusive",
            ("python", false) => "yield",
            (_, true) => "latency",
            _ if name.starts_with("VLLM::") || name.starts_with("ZMQbg/") => "latency",
            _ => "plain",
        };
        ensure!(class == expected, "{thread} is not {expected}");
        seats.extend(thread["seat"].as_u64().map(|cpu| cpu / 2));
        seen.insert(format!("{}{name}: {class}", if is_main { "+" } else { "" }));
        if is_main && name == "VLLM::Worker_TP" {
            workers.insert(thread["tid"].to_string());
        }
    }
    note(format!("{seen:?}"));
    ensure!(seats.len() == 3 && workers.len() == 2, "not a core each: {seats:?}, {workers:?}");
    ensure!(seen.contains("python: yield"), "no tokenizer was found");
    Ok(workers)
}

pub fn each_process_has_its_class_also_after_a_worker_dies(guest: &Guest) -> Result<()> {
    guest.sh("cp -r /usr/local/vllm/cache /tmp")?;
    let env = ENVIRONMENT.map(|(name, value)| (name.into(), value.into())).into();
    let server = ContainerSpec { env, ..ContainerSpec::new(SERVE, 3000) };
    let server = guest.run_pod(&server.in_pod("llm", "critical").annotate("profile", "vllm"))?;
    let cgroup = &server.main().cgroup;
    // A pod gets 64 MB of shared memory unless it mounts more, and vLLM's workers need more.
    guest.sh("mount -o remount,size=2G $(findmnt -nlo TARGET -S shm)")?;
    expect_cpus(guest, &[(&server, "0-7")])?;
    let before = check_classes(guest, cgroup)?;
    note(guest.sh("temper explain llm")?);

    let engine = guest.sh("pgrep -x VLLM::EngineCor")?;
    guest.sh(&format!(
        "kill -KILL {}; while [ -e /proc/{engine} ]; do sleep 1; done
         until pgrep -x VLLM::EngineCor; do sleep 1; done; truncate -s 0 /var/log/pods/*.log",
        before.first().map_or("", String::as_str)
    ))?;
    ensure!(check_classes(guest, cgroup)?.is_disjoint(&before), "the workers did not restart");
    the_benchmarks_clients_log_each_token(guest)
}

/// The benchmark runs these clients only beside a GPU, so this is where they are tried.
fn the_benchmarks_clients_log_each_token(guest: &Guest) -> Result<()> {
    let first_tokens = guest.sh(
        "/usr/local/vllm/bin/python /usr/local/share/workloads/llm_client.py 1 20 >&2 & client=$!
         until [ $(cat /run/load/progress 2>/dev/null | wc -l) -ge 70 ]; do kill -0 $client; sleep 0.5; done
         kill $client; head -n 70 /run/load/progress | awk 'NF == 5 { print NR }' | xargs",
    )?;
    ensure!(first_tokens == "1 33 65", "answers of 32 tokens start at lines {first_tokens}");
    Ok(())
}
