//! `temper run` against the mock as CRI-O: the rest of the suite again, and what only CRI-O does.
//! CRI-O itself is not run.

use std::{env, fs, process::Command};

use serde_json::Value;

use crate::{
    mock::{
        Connection, Plugin, both, container, eventually, field, pod, resources, text_at, updates,
    },
    personality::{self, Personality},
};

#[test]
fn the_suite_passes_under_crio_too() {
    let mut suite = Command::new(env::current_exe().unwrap());
    suite.args([
        "admin::",
        "endurance::",
        "handover::",
        "limits::",
        "pre_stop::",
        "run::",
        "stored::",
    ]);
    let output = suite.env(personality::VARIABLE, "cri-o").output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains("run::a_containers_life"), "{report}");
}

fn start() -> (Plugin, Connection) {
    let mut plugin = Plugin::start();
    plugin.personality = Personality::CriO;
    let (runtime, _) = plugin.synchronized(&[]);
    (plugin, runtime)
}

/// A pod of one container, with the cgroup that its QoS class has below `/kubepods`.
fn message(name: &str, id: &str, tier: &str, class: &str, millicores: u64, cpus: &str) -> Vec<u8> {
    let pod = [pod(name, tier), field(8, field(3, format!("/kubepods/{class}pod{name}")))];
    let image = field(22, field(1, "docker.io/library/onnx:1"));
    let container = [container(name, millicores, cpus), field(1, id), image];
    [field(1, pod.concat()), field(2, container.concat())].concat()
}

fn owner(name: &str, id: &str, cpus: &str) -> Vec<u8> {
    message(name, id, "critical", "", 1000, cpus)
}

/// Creates and starts a container. Returns its cpuset, and the updates to others.
fn run(runtime: &mut Connection, message: impl Fn(&str) -> Vec<u8>) -> (String, Vec<String>) {
    let reply = runtime.call("CreateContainer", &message(""));
    let cpus = text_at(&reply, &[1, 6, 2, 2, 6]);
    for method in ["PostCreateContainer", "StartContainer", "PostStartContainer"] {
        assert_eq!(runtime.call(method, &message(&cpus)), b"");
    }
    (cpus, updates(&reply, 2))
}

fn each_container(plugin: &Plugin, key: &str) -> Vec<String> {
    let status: Value = serde_json::from_str(&plugin.status("json")).unwrap();
    let containers = status["containers"].as_array().unwrap();
    containers.iter().map(|container| container[key].as_str().unwrap().to_owned()).collect()
}

#[test]
fn the_class_comes_from_a_bare_slice_and_the_image_from_an_annotation() {
    let (plugin, mut runtime) = start();
    run(&mut runtime, |cpus| message("web", "web", "", "burstable/", 100, cpus));
    let placed = run(&mut runtime, |cpus| owner("owner", "owner", cpus));
    assert_eq!(placed, ("2-3".into(), vec!["web=0-1,4-7".into()]));
    run(&mut runtime, |cpus| message("idle", "idle", "", "besteffort/", 0, cpus));
    assert_eq!(each_container(&plugin, "tier"), ["normal", "critical", "background"]);

    // The rule names the image as the pod's manifest did.
    let rule = "rules: [{match: {image: 'onnx:*'}, set: {tier: low}}]";
    fs::write(plugin.path("config"), rule).unwrap();
    plugin.log_with("ml/web/main: low by rule 1");
}

#[test]
fn a_failed_creation_with_no_stop_gives_way_to_its_retry() {
    let (plugin, mut runtime) = start();
    runtime.call("CreateContainer", &owner("owner", "failed", ""));
    assert_eq!(run(&mut runtime, |cpus| owner("owner", "retry", cpus)).0, "2-3");
    assert_eq!(each_container(&plugin, "id"), ["retry"]);
}

#[test]
fn a_pod_that_is_removed_without_being_stopped_frees_its_cores() {
    let (_plugin, mut runtime) = start();
    run(&mut runtime, |cpus| owner("owner", "owner", cpus));
    runtime.call("RemovePodSandbox", &field(1, pod("owner", "critical")));
    assert_eq!(runtime.create("web", "normal", 100).0, "0-7");
}

#[test]
fn the_order_of_grants_survives_a_list_with_no_creation_times() {
    let (mut plugin, mut runtime) = start();
    for name in ["owner", "second"] {
        run(&mut runtime, |cpus| owner(name, name, cpus));
    }
    drop(runtime);
    let listed = [owner("second", "second", "4-5"), owner("owner", "owner", "2-3")];
    assert_eq!(plugin.synchronized(&listed.concat()).1, [""; 0]);
    assert_eq!(each_container(&plugin, "id"), ["owner", "second"]);
}

#[test]
fn a_resize_outlasts_a_restart_after_which_crio_lists_the_first_size() {
    let (mut plugin, mut runtime) = start();
    let as_created = |cpus: &str| both("owner", "critical", 2000, cpus);
    run(&mut runtime, as_created);
    runtime.call("UpdateContainer", &[as_created("0-7"), field(3, resources(4000, ""))].concat());
    drop(runtime);
    let _runtime = plugin.synchronized(&as_created("0-7"));
    assert_eq!(each_container(&plugin, "ownedCpus"), ["2-5"]);

    eventually(|| {
        fs::read_to_string(plugin.path("run/state.json")).ok().filter(|it| it.contains("4000"))
    });
    plugin.kill();
    plugin.process = plugin.another().spawn().unwrap();
    let _runtime = plugin.synchronized(&as_created("0-7"));
    assert_eq!(each_container(&plugin, "ownedCpus"), ["2-5"]);
}
