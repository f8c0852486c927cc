//! The admin socket, and the commands that use it.

use std::{
    fs,
    net::TcpListener,
    process::{Command, Stdio},
};

use crate::mock::{Plugin, both, eventually};

#[test]
fn readiness_follows_the_runtime_and_labels_are_escaped() {
    let mut plugin = Plugin::start();
    assert!(plugin.get("/healthz").contains(" 200 ") && plugin.get("/readyz").contains(" 503 "));
    let _runtime = plugin.synchronized(&both("a\"\\\n} 1", "high", 100, ""));
    assert!(
        plugin.get("/readyz").contains(" 200 ")
            && plugin.get("/observe?seconds=1e9").contains(" 400 ")
    );
    let metrics = plugin.get("/metrics");
    let line =
        r#"temper_container_tier{namespace="ml",pod="a\"\\\\n} 1",container="main",tier="high"} 1"#;
    assert!(metrics.contains(line), "{metrics}");
}

#[test]
fn a_bare_port_is_served_on_ipv4_and_ipv6() {
    let plugin = Plugin::start();
    let port = plugin.serve_metrics("");
    match TcpListener::bind("[::1]:0") {
        Ok(_) => assert!(plugin.get_from(("::1", port), "/healthz").ends_with("ok\n")),
        Err(_) => eprintln!("SKIPPED in part: this machine has no IPv6, so only IPv4 was tried"),
    }
}

#[test]
fn explain_finds_the_pod_or_the_nearest() {
    let mut plugin = Plugin::start();
    let _runtime = plugin.synchronized(&both("onnx", "critical", 8000, ""));
    let explain = |pod| plugin.client(&["explain", pod, "--seconds", "0.1"]).output().unwrap();
    for pod in ["onnx", "ml/onnx", "pod/onnx", "ml/onnx/main"] {
        assert!(
            String::from_utf8_lossy(&explain(pod).stdout).contains("demoted: demoted to 3 cores"),
            "{pod}"
        );
    }
    let typo = explain("onx");
    assert!(
        typo.status.code() == Some(2)
            && String::from_utf8_lossy(&typo.stderr).contains("mean ml/onnx?")
    );
}

#[test]
fn safe_mode_survives_a_restart() {
    let mut plugin = Plugin::start();
    plugin.kill();
    assert!(plugin.client(&["safe-mode", "on"]).output().unwrap().status.success());
    plugin.process = plugin.another().spawn().unwrap();
    let (mut runtime, _) = plugin.synchronized(&[]);
    assert_eq!(runtime.create("web", "normal", 100).0, "");
    assert!(plugin.client(&["safe-mode", "off"]).output().unwrap().status.success());
    assert_eq!(runtime.create("later", "normal", 100).0, "0-7");
}

#[test]
fn a_trial_ends_with_its_client() {
    let mut plugin = Plugin::start();
    let _runtime = plugin.synchronized(&both("web", "high", 1000, ""));
    // The score hangs only while the profile is on trial.
    let score = format!(
        "if {} status --run-dir run | grep -q 'on trial'; then exec sleep 8; fi; echo 1",
        env!("CARGO_BIN_EXE_temper")
    );
    for signal in ["INT", "KILL"] {
        let mut refine = plugin.client(&[
            "profile",
            "refine",
            "web",
            "--try",
            "onnx",
            "--warm-up",
            "0",
            "--record",
            signal,
        ]);
        let mut refine =
            refine.args(["--", "sh", "-c", &score]).stderr(Stdio::null()).spawn().unwrap();
        eventually(|| plugin.status("table").contains("onnx on trial").then_some(()));
        Command::new("kill").args(["-s", signal, &refine.id().to_string()]).status().unwrap();
        assert!(!refine.wait().unwrap().success());
        eventually(|| (!plugin.status("table").contains("on trial")).then_some(()));
        assert!(fs::read_to_string(plugin.path(signal)).unwrap().contains(r#""finished": false"#));
        assert!(!plugin.path("refined.yaml").exists());
    }
}
