//! Files that the release wrote or accepted still open whole. They are in tests/released.

use std::fs;

use serde_json::{Value, json};

use crate::{
    FOUR_BY_TWO,
    api_server::ApiServer,
    fields::json_fields,
    mock::{Plugin, at, both, container, eventually, field, pod, text_at},
    released::{json_of, pod_with_uid},
    temper,
};

const CONFIG: &str = include_str!("../released/config.yaml");
const STATE: &str = include_str!("../released/state.json");

/// Restarts the plugin with the released profiles, and with a config.
fn plugin_on(topology: &'static str, config: &str) -> Plugin {
    let mut plugin = Plugin::start_on(topology);
    plugin.kill();
    fs::write(plugin.path("config"), config).unwrap();
    plugin.process =
        plugin.another().args(["--profiles", "tests/released/profiles"]).spawn().unwrap();
    plugin
}

/// Later versions may add fields anywhere, but everything in `released` must still be there.
fn assert_holds(now: &Value, released: &Value, path: &str) {
    match released {
        Value::Object(entries) => {
            for (key, value) in entries {
                assert_holds(&now[key], value, &format!("{path}.{key}"));
            }
        }
        Value::Array(items) => {
            assert_eq!(now.as_array().map(Vec::len), Some(items.len()), "{path} is now {now}");
            for (index, item) in items.iter().enumerate() {
                assert_holds(&now[index], item, &format!("{path}[{index}]"));
            }
        }
        _ => assert_eq!(now, released, "{path}"),
    }
}

#[test]
fn the_released_config_and_annotations_give_the_same_plan() {
    let mut plan = temper();
    plan.args(["plan", "-o", "json", "--topology", "synthetic:package:1 core:20 pu:2"]);
    plan.args(["--config", "tests/released/config.yaml", "--profiles", "tests/released/profiles"]);
    let mut released: Value = serde_json::from_str(include_str!("../released/plan.json")).unwrap();
    // A reason is for people to read, so its wording may improve.
    for container in released["containers"].as_array_mut().unwrap() {
        container.as_object_mut().unwrap().remove("reason");
    }
    assert_holds(&json_of(plan.arg("tests/released/pods.yaml")), &released, "plan");
}

#[test]
fn the_released_config_binds_memory_on_a_node() {
    let mut plugin = plugin_on("synthetic:package:2 numa:1 core:3 pu:2", CONFIG);
    let (mut runtime, _) = plugin.synchronized(&[]);
    let confined = field(6, [field(1, "placement.temper.nri.io"), field(2, "confined")].concat());
    let event =
        [field(1, [pod("a", "critical"), confined].concat()), field(2, container("a", 4000, ""))];
    let reply = runtime.call("CreateContainer", &event.concat());
    let (cpus, mems) = (text_at(&reply, &[1, 6, 2, 2, 6]), text_at(&reply, &[1, 6, 2, 2, 7]));
    assert_eq!((cpus.as_str(), mems.as_str()), ("6-9", "1"));
}

/// Gives the profile as it applies to a container of 2 CPUs, and the variables that it sets.
fn applied(topology: &'static str, profile: &str) -> (Value, Vec<String>) {
    let rule = format!("rules: [{{match: {{container: main}}, set: {{profile: {profile}}}}}]");
    let mut plugin = plugin_on(topology, &rule);
    let (mut runtime, _) = plugin.synchronized(&[]);
    let reply = runtime.call("CreateContainer", &both("a", "critical", 2000, ""));
    let variable = |entry: &Vec<u8>| format!("{}={}", text_at(entry, &[1]), text_at(entry, &[2]));
    let mut variables: Vec<_> = at(&reply, &[1, 4]).iter().map(variable).collect();
    variables.sort();
    let mut observed = json_of(&mut plugin.client(&["explain", "a", "--seconds=0.1", "-o=json"]));
    (observed["containers"][0]["appliedProfile"].take(), variables)
}

#[test]
fn the_released_profiles_open_whole() {
    let (profile, variables) = applied("synthetic:core:4 pu:2", "server");
    let groups = json!([
        {"name": "io", "class": "latency", "names": ["grpc*", "event_loop"], "hottest": false},
        {"name": "compute", "class": "exclusive", "names": [], "hottest": true},
        {"name": "logs", "class": "yield", "names": ["flusher"], "hottest": false},
    ]);
    let expected = json!({"threads": 2, "placement": "confined", "groups": groups});
    assert_holds(&profile, &expected, "server");
    assert_eq!(variables, ["GOMAXPROCS=2", "OMP_NUM_THREADS=2"]);

    let (variant, variables) = applied("synthetic:core:2 pu:2", "server");
    let expected = json!({"threads": 1, "placement": "grouped", "groups": [{"name": "compute"}]});
    assert_holds(&variant, &expected, "server on two cores");
    assert_eq!(variables, ["MKL_NUM_THREADS=1"]);

    let (learned, _) = applied("synthetic:core:4 pu:2", "learned");
    let expected = json!({"threads": 3, "groups": [{"class": "exclusive", "hottest": true}]});
    assert_holds(&learned, &expected, "learned");
}

#[test]
fn a_released_profile_is_still_suggested_for_its_images() {
    let mut plugin = plugin_on(FOUR_BY_TWO, "");
    let with_image = [container("a", 2000, ""), field(22, field(1, "example.com/server:1"))];
    let _runtime =
        plugin.synchronized(&[field(1, pod("a", "high")), field(2, with_image.concat())].concat());
    let observed = json_of(&mut plugin.client(&["explain", "a", "--seconds=0.1", "-o=json"]));
    assert_eq!(observed["containers"][0]["suggestedProfile"], "server");
}

/// Starts the plugin on a state file while the API is down, so that all it knows comes from the file.
fn status_from(state: &str) -> (Plugin, Value) {
    let mut plugin = Plugin::start();
    plugin.kill();
    fs::write(plugin.path("config"), "mode: observe").unwrap();
    fs::create_dir_all(plugin.path("run")).unwrap();
    fs::write(plugin.path("run/state.json"), state).unwrap();
    ApiServer::unavailable().restart(&mut plugin);
    // The first has its tier from its PriorityClass. Both owners' cpusets say nothing of their cores.
    let pods = [("classed", "", 2000), ("owner", "critical", 2000)];
    let pods = pods.map(|(name, tier, millicores)| pod_with_uid(name, tier, millicores, ""));
    let _runtime = plugin.synchronized(&pods.concat());
    let status = json_of(&mut plugin.client(&["status", "-o", "json"]));
    (plugin, status)
}

#[test]
fn the_released_state_file_opens_whole() {
    let (plugin, status) = status_from(STATE);
    // In the file, the owner is the older, a core before its own is free, and the node's annotation
    // overrules the config's mode.
    let containers = json!([
        {"pod": "owner", "tier": "critical", "ownedCpus": "4-5"},
        {"pod": "classed", "tier": "critical", "ownedCpus": "6-7"},
    ]);
    assert_holds(&status, &json!({"mode": "full", "containers": containers}), "status");
    assert!(!plugin.path("run/state.unreadable").exists());

    let (_, status) = status_from(&STATE.replace(r#""safeMode":false"#, r#""safeMode":true"#));
    assert_eq!(status["safeMode"], true);
}

#[test]
fn safe_mode_that_the_release_turned_on_stays_on() {
    let mut plugin = Plugin::start();
    plugin.kill();
    fs::create_dir_all(plugin.path("run")).unwrap();
    fs::write(plugin.path("run/safe-mode"), "").unwrap();
    plugin.process = plugin.another().spawn().unwrap();
    let _runtime = plugin.synchronized(&[]);
    eventually(|| plugin.status("json").contains(r#""safeMode": true"#).then_some(()));
}

/// No command reads a record, but users' scripts do, so a new one must have all that an old one had.
#[test]
fn a_refine_record_has_every_field_of_the_released_one() {
    let mut plugin = plugin_on(FOUR_BY_TWO, "rules: [{set: {profile: pytorch}}]");
    let _runtime = plugin.synchronized(&both("web", "high", 1000, ""));
    let score = "if \"$0\" status --run-dir run | grep -q 'on trial'; then echo 2; else echo 1; fi";
    let mut refine = plugin.client(&[
        "profile",
        "refine",
        "web",
        "--try=onnx",
        "--warm-up=0",
        "--rounds=6",
        "--record=record",
    ]);
    let output =
        refine.args(["--", "sh", "-c", score]).arg(temper().get_program()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let record: Value = serde_json::from_slice(&fs::read(plugin.path("record")).unwrap()).unwrap();
    let released: Value = serde_json::from_str(include_str!("../released/refine.json")).unwrap();
    let lost = &json_fields(&released) - &json_fields(&record);
    assert!(lost.is_empty(), "a record no longer has {lost:?}");
    for pointer in ["/version", "/container", "/kept", "/arms/0/applies", "/arms/1/applies"] {
        assert_eq!(record.pointer(pointer), released.pointer(pointer), "{pointer}");
    }
}
