//! `temper run` on the wire.

use std::{
    fs,
    io::{self, BufRead, BufReader, Write},
    process::Command,
    thread,
};

use rustix::process::{Pid, Signal, kill_process};
use ttrpc::proto::MessageHeader;

use crate::mock::{
    Connection, Plugin, at, both, container, eventually, field, number, pod, resources, updates,
};

#[test]
fn a_containers_life_moves_the_pool() {
    let mut plugin = Plugin::start();
    eventually(|| plugin.status("table").contains("waiting for").then_some(()));
    let (mut runtime, _) = plugin.synchronized(&[]);
    assert_eq!(runtime.create("web", "normal", 100), ("0-7".into(), vec![]));
    assert_eq!(
        runtime.create("onnx", "critical", 3000),
        ("0-7".into(), vec!["web=0-1,6-7".into()])
    );

    let onnx = both("onnx", "critical", 3000, "0-7");
    let resize = [onnx.clone(), field(3, resources(2000, ""))].concat();
    assert_eq!(updates(&runtime.call("UpdateContainer", &resize), 1), ["web=0-1,4-7"]);
    let stopped = runtime.call("StopContainer", &onnx);
    assert_eq!(updates(&stopped, 1), ["web=0-7"]);
    assert_eq!(at(&stopped, &[1, 2, 1, 1]).len(), 1, "older CRI-O needs a memory section");

    Command::new("kill").arg(plugin.process.id().to_string()).status().unwrap();
    assert_eq!(plugin.process.wait().unwrap().code(), Some(0));
}

#[test]
fn a_split_synchronize_is_answered_at_its_end_and_forgotten_if_cut_short() {
    let mut plugin = Plugin::start();
    let more = number(3, 1);
    plugin
        .accept()
        .call("Synchronize", &[both("ghost", "critical", 4000, ""), more.clone()].concat());

    let mut runtime = plugin.accept();
    let crowd: Vec<u8> =
        (0..300).flat_map(|n| both(&format!("container-{n}"), "low", 0, "")).collect();
    assert_eq!(runtime.call("Synchronize", &[crowd, more].concat()), number(2, 1));
    let stopped = field(2, [container("stopped", 2000, ""), number(4, 4)].concat());
    let reply =
        runtime.call("Synchronize", &[both("owner", "critical", 2000, ""), stopped].concat());
    let updates = updates(&reply, 1);
    assert!(
        updates.len() == 300 && updates.iter().all(|update| update.ends_with("=0-1,4-7")),
        "{updates:?}"
    );
}

#[test]
fn a_synchronize_above_ttrpcs_limit_is_accepted() {
    let mut plugin = Plugin::start();
    let listed =
        [field(99, vec![0; 5 << 20]), both("a", "critical", 2000, ""), both("b", "low", 0, "")]
            .concat();
    assert_eq!(plugin.synchronized(&listed).1, ["b=0-1,4-7"]);
}

#[test]
fn malformed_messages_fail_no_container_and_end_nothing() {
    let mut plugin = Plugin::start();
    let (mut runtime, _) = plugin.synchronized(&[]);
    runtime.request("NoSuchMethod", &[]);
    assert_eq!(runtime.response().status.code.value(), 12);
    for method in
        ["RunPodSandbox", "CreateContainer", "UpdateContainer", "StopContainer", "StateChange"]
    {
        for payload in [&b""[..], b"\x0a\xff\xff", b"\xff\xff\xff"] {
            assert_eq!(runtime.call(method, payload), b"");
        }
    }
    runtime.send(1, MessageHeader::new_request(1, 0), b"\xff");
    assert_eq!(runtime.response().status.code.value(), 0);
    runtime.0.write_all(b"\0\0\0\x01\0\0\0\x0a\xff\xff\xff\xff\0\0\0\x01\x01\0").unwrap();

    // An unreadable list must not pass for an empty node.
    plugin.accept().request("Synchronize", b"\x0a\xff\xff");
    assert_eq!(plugin.synchronized(&[]).0.create("a", "normal", 0).0, "0-7");
}

#[test]
fn updates_with_no_reply_to_ride_on_come_by_reconnecting() {
    let mut plugin = Plugin::start();
    let web = both("web", "normal", 100, "0-1,4-7");
    let (mut runtime, _) =
        plugin.synchronized(&[web.clone(), both("owner", "critical", 2000, "0-7")].concat());
    runtime
        .call("StateChange", &[number(1, 11), field(3, container("owner", 2000, "0-7"))].concat());
    assert_eq!(plugin.synchronized(&web).1, ["web=0-7"]);
}

#[test]
fn a_restart_keeps_grants_with_or_without_a_readable_state_file() {
    let mut plugin = Plugin::start();
    let (mut runtime, _) = plugin.synchronized(&[]);
    runtime.create("gone", "critical", 2000);
    runtime.create("owner", "critical", 2000);
    runtime.call("StopContainer", &both("gone", "critical", 2000, ""));
    let state = plugin.path("run/state.json");
    eventually(|| {
        fs::read_to_string(&state)
            .ok()
            .filter(|text| text.contains("owner") && !text.contains("gone"))
    });

    // The owner's cpuset holds every CPU, so only the file knows its core.
    plugin.kill();
    plugin.process = plugin.another().spawn().unwrap();
    let listed = |web_cpus| {
        [both("owner", "critical", 2000, "0-7"), both("web", "normal", 0, web_cpus)].concat()
    };
    let (_runtime, updates) = plugin.synchronized(&listed(""));
    assert_eq!(updates, ["web=0-3,6-7"]);

    plugin.kill();
    fs::write(&state, r#"{"version": 99}"#).unwrap();
    plugin.process = plugin.another().spawn().unwrap();
    assert!(plugin.synchronized(&listed("0-3,6-7")).1.is_empty());
    assert_eq!(
        fs::read_to_string(plugin.path("run/state.unreadable")).unwrap(),
        r#"{"version": 99}"#
    );
}

#[test]
fn a_cpuset_that_another_manager_set_before_the_plugin_came_is_left_alone() {
    let mut plugin = Plugin::start();
    let listed = [both("pinned", "normal", 2000, "4-5"), both("owner", "critical", 2000, "")];
    let (_runtime, updates) = plugin.synchronized(&listed.concat());
    assert_eq!(updates, [""; 0]);
    assert!(plugin.status("table").contains("set the cpuset of ml/pinned/main"));
}

#[test]
fn containers_that_inherit_a_pod_level_limit_own_it_once() {
    let mut plugin = Plugin::start();
    let (mut runtime, _) = plugin.synchronized(&[]);
    let cpu = [field(1, number(1, 4096)), field(2, number(1, 400_000))].concat();
    let linux = [field(2, field(2, cpu)), field(3, "/kubepods/pod1")].concat();
    let pod = [pod("pipeline", "critical"), field(8, linux)].concat();
    for name in ["decode", "model", "encode"] {
        let container = [container(name, 4000, ""), field(3, name)].concat();
        runtime.call("CreateContainer", &[field(1, &pod), field(2, container)].concat());
    }
    assert!(plugin.status("json").contains(r#""sharedCpus": "0-1,6-7""#));
}

#[test]
fn a_tenants_text_stays_text() {
    let mut plugin = Plugin::start();
    let (mut runtime, _) = plugin.synchronized(&[]);
    assert_eq!(runtime.create("a\x1b[2J", "x\nERROR forged", 2000).0, "0-7");
    for shown in [plugin.log_with("forged"), plugin.status("table")] {
        assert!(
            shown.contains("forged") && !shown.contains('\x1b') && !shown.contains("\nERROR"),
            "{shown}"
        );
    }
}

#[test]
fn a_pod_whose_text_is_not_utf_8_affects_no_other() {
    let mut plugin = Plugin::start();
    let entry = [field(1, b"\xff"), field(2, b"\xc3(")].concat();
    let odd_pod = [pod("odd", "low"), field(2, b"\xff"), field(5, &entry), field(6, &entry)];
    let odd = [container("odd", 100, ""), field(6, &entry), field(8, b"A=\xff")];
    let listed =
        [field(1, odd_pod.concat()), field(2, odd.concat()), both("owner", "critical", 2000, "")];
    assert_eq!(plugin.synchronized(&listed.concat()).1, ["odd=0-1,4-7"]);
}

#[test]
fn a_stock_cuda_image_gets_the_shared_pool_on_a_node_with_no_gpu() {
    let mut plugin = Plugin::start();
    let (mut runtime, _) = plugin.synchronized(&both("owner", "critical", 2000, ""));
    let cuda = [container("cuda", 100, ""), field(8, "NVIDIA_VISIBLE_DEVICES=all")].concat();
    let event = [field(1, pod("cuda", "normal")), field(2, cuda)].concat();
    assert_eq!(at(&runtime.call("CreateContainer", &event), &[1, 6, 2, 2, 6]), [b"0-1,4-7"]);
    assert!(!plugin.status("json").contains("hookedGpu"));
}

#[test]
fn only_the_kubelet_can_say_that_a_container_has_requested_cores() {
    let mut plugin = Plugin::start();
    let (mut runtime, _) = plugin.synchronized(&[]);
    let ids = field(6, [field(1, "temper.nri.io/cores"), field(2, "2,0")].concat());
    for (name, on_the_pod, cpus) in [("forged", &ids[..], "0-7"), ("real", &[], "2-5")] {
        let (pod, container) = (pod(name, "normal"), container(name, 100, ""));
        let event =
            [field(1, [&pod, on_the_pod].concat()), field(2, [container, ids.clone()].concat())];
        let reply = runtime.call("CreateContainer", &event.concat());
        assert_eq!(at(&reply, &[1, 6, 2, 2, 6]), [cpus.as_bytes()]);
    }
}

#[test]
fn a_second_plugin_in_the_same_folder_refuses_to_start() {
    let mut plugin = Plugin::start();
    let _runtime = plugin.synchronized(&[]);
    assert_eq!(plugin.another().status().unwrap().code(), Some(1));
    plugin.log_with("another temper is running");
    assert!(plugin.status("json").contains("\"ready\": true"));
}

#[test]
fn a_full_disk_under_the_log_changes_no_reply() {
    let mut plugin = Plugin::start();
    plugin.kill();
    let full = fs::File::options().write(true).open("/dev/full").unwrap();
    plugin.process = plugin.another().stderr(full).spawn().unwrap();
    let (mut runtime, _) = plugin.synchronized(&both("web", "bad tier", 100, ""));
    assert_eq!(runtime.create("owner", "critical", 2000).1, ["web=0-1,4-7"]);
}

/// With a line for each container: more than the pipe and the plugin's queue hold together.
fn plugin_with_a_stalled_log() -> (Plugin, Connection, io::PipeReader) {
    let mut plugin = Plugin::start();
    plugin.kill();
    let (reader, writer) = io::pipe().unwrap();
    plugin.process = plugin.another().stderr(writer).spawn().unwrap();
    let listed: Vec<u8> = (0..12_000).flat_map(|n| both(&format!("c{n}"), "low", 0, "")).collect();
    let (runtime, _) = plugin.synchronized(&listed);
    (plugin, runtime, reader)
}

#[test]
fn a_log_that_nobody_reads_holds_up_no_reply_and_owns_up_to_its_gap() {
    let (_plugin, mut runtime, reader) = plugin_with_a_stalled_log();
    assert_eq!(runtime.create("web", "normal", 100).0, "0-7");
    let mut lines = BufReader::new(reader).lines().map(Result::unwrap);
    let reading =
        thread::spawn(move || lines.any(|line| line.contains("was not being read, and lacks")));
    eventually(|| reading.is_finished().then_some(()));
    assert!(reading.join().unwrap());
}

#[test]
fn a_log_that_nobody_reads_holds_up_no_exit() {
    let (mut plugin, _runtime, _reader) = plugin_with_a_stalled_log();
    kill_process(Pid::from_child(&plugin.process), Signal::TERM).unwrap();
    assert!(eventually(|| plugin.process.try_wait().unwrap()).success());
}

#[test]
fn a_placement_is_logged_when_its_reason_changes_and_only_then() {
    let mut plugin = Plugin::start();
    let (mut runtime, _) = plugin.synchronized(&both("web", "normal", 100, ""));
    runtime.create("owner", "critical", 3000);
    runtime.create("crowd", "normal", 4500);
    plugin.log_with("demoted to 1 core");
    let rule = "rules: [{match: {container: main}, set: {tier: low}}]";
    runtime.create("plain", "", 100);
    fs::write(plugin.path("config"), rule).unwrap();
    let log = plugin.log_with("ml/plain/main: low");
    assert_eq!(log.matches("ml/owner/main: CPUs 2-5").count(), 1, "{log}");
}
