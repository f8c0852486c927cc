//! `temper plan` and `temper topology`.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{FOUR_BY_TWO, temper};

fn succeed(arguments: &[&str]) -> String {
    let output = temper().args(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn plan(topology: &str, more: &[&str]) -> Value {
    serde_json::from_str(&succeed(
        &[&["plan", "--config", "/dev/null", "-o", "json", "--topology", topology], more].concat(),
    ))
    .unwrap()
}

#[test]
fn the_json_plan_has_its_fixed_shape() {
    let expected = json!({"reservedCpus": "0-1", "sharedCpus": "0-1,6-7", "containers": [{
        "namespace": "ml", "pod": "onnx", "container": "server", "tier": "critical", "placement": "grouped", "ownedCpus": "2-5",
        "cpus": "0-7", "reason": "critical by annotation; owns 2 cores, 1 soft for a request of 3"}]});
    assert_eq!(plan(FOUR_BY_TWO, &["examples/onnx.yaml"]), expected);
}

#[test]
fn the_table_maps_the_cores() {
    let table = succeed(&[
        "plan",
        "--config",
        "/dev/null",
        "--topology",
        FOUR_BY_TWO,
        "examples/onnx.yaml",
    ]);
    assert!(table.contains("2-5 (A)") && table.contains("[rr][AA][AA][..]"), "{table}");
}

#[test]
fn every_example_plans_without_a_complaint() {
    for file in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/examples"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
    {
        let path = file.to_str().unwrap();
        if path.ends_with("config.yaml") {
            succeed(&["plan", "--config", path, "--topology", FOUR_BY_TWO, "examples/onnx.yaml"]);
        } else if path.ends_with(".yaml") {
            let reason = plan(FOUR_BY_TWO, &[path])["containers"][0]["reason"].to_string();
            assert!(
                reason.contains("by annotation") && !reason.contains("ignored"),
                "{path}: {reason}"
            );
        }
    }
}

#[test]
fn replicas_arrive_in_turn() {
    let plan = plan("synthetic:core:6 pu:2", &["--replicas", "2", "examples/onnx.yaml"]);
    assert_eq!(
        [&plan["containers"][1]["pod"], &plan["containers"][1]["ownedCpus"]],
        ["onnx-1", "6-9"]
    );
}

#[test]
fn an_export_reads_back_however_it_was_saved() {
    let machine = "synthetic:package:2 numa:1 l3:2 core:2 pu:2";
    let xml = succeed(&["topology", "--topology", machine, "-o", "xml"]);
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("machine.xml");
    let commented = xml
        .replace("<topology", "<!-- a node -->\n<topology")
        .replace("<object type=\"Core\"", "<!-- a core --><object type='Core'");
    for text in [xml.clone(), format!("\u{feff}\r\n{}", xml.replace('\n', "\r\n")), commented] {
        fs::write(&file, text).unwrap();
        assert_eq!(
            succeed(&["topology", "--topology", file.to_str().unwrap()]),
            succeed(&["topology", "--topology", machine])
        );
    }
    assert!(
        succeed(&["topology", "--topology", machine])
            .starts_with("16 CPUs, 8 cores, 4 last-level caches, 2 NUMA nodes")
    );
}

#[test]
fn bad_input_exits_2_with_the_file_the_line_and_the_fix() {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("input");
    let path = file.to_str().unwrap();
    let run = [
        "run",
        "--scheduler",
        "off",
        "--nri-socket",
        path,
        "--run-dir",
        folder.path().to_str().unwrap(),
    ];
    let cases: [(&[&str], &str, &str); 7] = [
        (
            &["plan", "--config", path, "examples/onnx.yaml"],
            "\nmoed: full",
            "input, line 2: unknown key \"moed\"; did you mean \"mode\"?",
        ),
        (
            &[&run[..], &["--config", path]].concat(),
            "systemRequest: x",
            "input, line 1: systemRequest: \"x\" is not an amount of CPU; write",
        ),
        (&["plan", path], "kind: Pod\nspec:\n\tcontainers: []", "input, line 3: "),
        (&["plan", "missing.yaml"], "", "missing.yaml: cannot read it"),
        (
            &["topology", "--topology", path],
            "<topology>\n<object>\n</topology>",
            "input, line 3: not well-formed XML",
        ),
        (&["topology", "--topology", path], "\n<html/>", "input, line 2: not a topology"),
        (
            &["topology", "--topology", "synthetic:cores"],
            "",
            "synthetic:cores: not a description; write",
        ),
    ];
    for (arguments, text, message) in cases {
        fs::write(&file, text).unwrap();
        let output = temper().args(arguments).output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(2) && stderr.contains(message),
            "{arguments:?}: {stderr}"
        );
    }
}
