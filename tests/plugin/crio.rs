//! `temper run` against messages in the shapes that CRI-O 1.36 was seen to send, with crun and the
//! systemd driver. CRI-O itself is not run.

use serde_json::Value;

use crate::mock::{Connection, Plugin, field, number, resources, text_at, updates};

/// CRI-O's states. A container is unknown in CreateContainer, and created until after its start.
const UNKNOWN: u64 = 0;
const CREATED: u64 = 1;
const RUNNING: u64 = 3;

/// A pod of one container.
struct Pod {
    name: &'static str,
    /// The part of its slice's name that gives its QoS class, which is empty for Guaranteed.
    class: &'static str,
    tier: Option<&'static str>,
    millicores: u64,
}

const WEB: Pod = Pod { name: "web", class: "burstable-", tier: None, millicores: 100 };
const OWNER: Pod = Pod { name: "owner", class: "", tier: Some("critical"), millicores: 1000 };

impl Pod {
    /// The pod's cgroup is a bare slice name, and the container has no quota, pid or creation time.
    fn message(&self, id: &str, state: u64, cpus: &str) -> Vec<u8> {
        let slice = format!("kubepods-{}pod{}.slice", self.class, self.name);
        let annotation = |key, value| field(6, [field(1, key), field(2, value)].concat());
        let pod = [
            field(1, self.name),
            field(2, self.name),
            field(4, "ml"),
            self.tier.map(|tier| annotation("tier.temper.nri.io", tier)).unwrap_or_default(),
            field(8, field(3, &slice)),
        ];
        let linux =
            [field(3, resources(self.millicores, cpus)), field(5, format!("{slice}:crio:{id}"))];
        let container = [
            field(1, id),
            field(2, self.name),
            field(3, "main"),
            number(4, state),
            annotation("io.kubernetes.cri-o.ImageName", "example.test/onnx:1"),
            field(11, linux.concat()),
        ];
        [field(1, pod.concat()), field(2, container.concat())].concat()
    }

    /// Returns the container's cpuset, and the updates to others.
    fn run(&self, runtime: &mut Connection, id: &str) -> (String, Vec<String>) {
        let reply = runtime.call("CreateContainer", &self.message(id, UNKNOWN, ""));
        let cpus = text_at(&reply, &[1, 6, 2, 2, 6]);
        for method in ["PostCreateContainer", "StartContainer", "PostStartContainer"] {
            assert_eq!(runtime.call(method, &self.message(id, CREATED, &cpus)), b"");
        }
        (cpus, updates(&reply, 2))
    }
}

fn each_container(plugin: &Plugin, key: &str) -> Vec<String> {
    let status: Value = serde_json::from_str(&plugin.status("json")).unwrap();
    let containers = status["containers"].as_array().unwrap();
    containers.iter().map(|container| container[key].as_str().unwrap().to_owned()).collect()
}

#[test]
fn the_class_comes_from_a_bare_slice_and_the_image_from_an_annotation() {
    let mut plugin = Plugin::start();
    let (mut runtime, _) = plugin.synchronized(&[]);
    WEB.run(&mut runtime, "web");
    assert_eq!(OWNER.run(&mut runtime, "owner"), ("2-3".into(), vec!["web=0-1,4-7".into()]));
    Pod { name: "idle", class: "besteffort-", tier: None, millicores: 0 }.run(&mut runtime, "idle");
    assert_eq!(each_container(&plugin, "tier"), ["normal", "critical", "background"]);

    let rule = "rules: [{match: {image: '*/onnx:*'}, set: {tier: low}}]";
    std::fs::write(plugin.path("config"), rule).unwrap();
    plugin.log_with("ml/web/main: low by rule 1");
}

#[test]
fn a_failed_creation_with_no_stop_gives_way_to_its_retry() {
    let mut plugin = Plugin::start();
    let (mut runtime, _) = plugin.synchronized(&[]);
    runtime.call("CreateContainer", &OWNER.message("failed", UNKNOWN, ""));
    assert_eq!(OWNER.run(&mut runtime, "retry").0, "2-3");
    assert_eq!(each_container(&plugin, "id"), ["retry"]);
}

#[test]
fn a_pod_that_is_removed_without_being_stopped_frees_its_cores() {
    let mut plugin = Plugin::start();
    let (mut runtime, _) = plugin.synchronized(&[]);
    OWNER.run(&mut runtime, "owner");
    runtime.call("RemovePodSandbox", &field(1, field(1, OWNER.name)));
    assert_eq!(WEB.run(&mut runtime, "web").0, "0-7");
}

#[test]
fn the_order_of_grants_survives_a_list_with_no_creation_times() {
    let mut plugin = Plugin::start();
    let (mut runtime, _) = plugin.synchronized(&[]);
    let second = Pod { name: "second", ..OWNER };
    OWNER.run(&mut runtime, "owner");
    second.run(&mut runtime, "second");
    drop(runtime);
    let listed = [second.message("second", RUNNING, "4-5"), OWNER.message("owner", RUNNING, "2-3")];
    assert_eq!(plugin.synchronized(&listed.concat()).1, [""; 0]);
    assert_eq!(each_container(&plugin, "id"), ["owner", "second"]);
}
