//! Everything that the release offered is still offered. tests/released/interface.txt is the list.

use std::{
    collections::BTreeSet,
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    os::unix::net::{UnixListener, UnixStream},
    process::Command,
    thread,
};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    FOUR_BY_TWO,
    api_server::ApiServer,
    fields::{json_fields, metric_series},
    mock::{Connection, Plugin, both, container, eventually, field, pod},
    temper,
};

/// The lines of one section of the list.
pub fn listed(section: &str) -> Vec<&'static str> {
    let heading = format!("[{section}]");
    let lines = include_str!("../released/interface.txt").lines();
    let lines = lines.skip_while(|line| *line != heading).skip(1);
    let lines = lines.take_while(|line| !(line.starts_with('[') && line.ends_with(']')));
    let entries: Vec<_> =
        lines.filter(|line| !line.is_empty() && !line.starts_with("# ")).collect();
    assert!(!entries.is_empty(), "the list has no section {heading}");
    entries
}

/// Runs a command that must succeed, and parses what it prints.
pub fn json_of(command: &mut Command) -> Value {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// A pod of one container, whose UID is its name so that the API server's pods can be matched to it.
pub fn pod_with_uid(name: &str, tier: &str, millicores: u64, cpus: &str) -> Vec<u8> {
    let pod = [pod(name, tier), field(3, name)].concat();
    [field(1, pod), field(2, container(name, millicores, cpus))].concat()
}

fn assert_offered(sections: &[&str], offered: &BTreeSet<String>) {
    let promised = sections.iter().flat_map(|section| listed(section));
    let lost: Vec<_> = promised.filter(|entry| !offered.contains(*entry)).collect();
    assert!(
        lost.is_empty(),
        "the release had {lost:#?} in {sections:?}; there is now {offered:#?}"
    );
}

/// The parser checks every argument before `--help`, and then stops without running the command.
fn help(line: &str) -> Result<String, String> {
    let output = temper().args(line.split(' ')).arg("--help").output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

/// Its one container has a profile and a finding, so that the optional fields appear.
fn plugin_with_a_demoted_owner() -> (Plugin, Connection) {
    let mut plugin = Plugin::start();
    let rule = "rules: [{match: {container: main}, set: {profile: onnx}}]";
    plugin.kill();
    fs::write(plugin.path("config"), rule).unwrap();
    plugin.process = plugin.another().spawn().unwrap();
    let (runtime, _) = plugin.synchronized(&both("onnx", "critical", 8000, ""));
    (plugin, runtime)
}

fn body_of(response: &str) -> &str {
    response.split_once("\r\n\r\n").unwrap().1
}

#[test]
fn every_command_and_flag_is_accepted() {
    for line in listed("commands") {
        help(line).unwrap_or_else(|error| panic!("`temper {line}`: {error}"));
    }
    for wrong in ["no-such-command", "run --no-such-flag", "run --scheduler no-such-value"] {
        assert!(help(wrong).is_err(), "--help hides the mistake in `temper {wrong}`");
    }
}

#[test]
fn the_version_follows_the_programs_name() {
    for flag in ["--version", "-V"] {
        let printed = String::from_utf8(temper().arg(flag).output().unwrap().stdout).unwrap();
        assert_eq!(printed, concat!("temper ", env!("CARGO_PKG_VERSION"), "\n"));
    }
}

#[test]
fn every_default_is_the_same() {
    for line in listed("defaults") {
        let (command, rest) = line.split_once(" --").unwrap();
        let (flag, default) = rest.split_once(' ').unwrap();
        let help = help(command).unwrap();
        let after_flag = help.split_once(&format!("--{flag} <")).unwrap().1;
        let stated = after_flag.split_once("[default: ").unwrap().1.split([']', ',']).next();
        assert_eq!(stated, Some(default), "`temper {command} --{flag}`");
    }
}

#[test]
fn commands_that_need_no_plugin_print_every_json_field() {
    let fields = |line: &str, more: &[&str]| {
        json_fields(&json_of(temper().args(line.split(' ')).args(more)))
    };
    let plan = "plan -o json --config /dev/null examples/onnx.yaml --topology";
    assert_offered(&["plan"], &fields(plan, &[FOUR_BY_TWO]));
    let machine = fields("topology -o json --topology tests/released/machine.xml", &[]);
    assert_offered(&["topology"], &machine);
    let profiles = fields("profile list -o json --profiles tests/released/profiles", &[]);
    assert_offered(&["profile list"], &profiles);
}

#[test]
fn the_built_in_profiles_remain() {
    let list = json_of(temper().args(["profile", "list", "-o", "json"]));
    let names = list.as_array().unwrap().iter().map(|one| one["name"].as_str().unwrap().into());
    assert_offered(&["built-in profiles"], &names.collect());
}

#[test]
fn doctor_prints_every_check_and_json_field() {
    let (plugin, _runtime) = plugin_with_a_demoted_owner();
    // Its exit status depends on the host.
    let output = plugin.client(&["doctor", "-o", "json", "--nri-socket", "absent"]).output();
    let checks: Value = serde_json::from_slice(&output.unwrap().stdout).unwrap();
    assert_offered(&["doctor"], &json_fields(&checks));
    let names = checks.as_array().unwrap().iter().map(|one| one["name"].as_str().unwrap().into());
    assert_offered(&["doctor's checks"], &names.collect());
}

#[test]
fn a_running_plugin_reports_every_json_field() {
    let (plugin, _runtime) = plugin_with_a_demoted_owner();
    let command = |line: &str| json_of(&mut plugin.client(&line.split(' ').collect::<Vec<_>>()));
    let route = |path: &str| serde_json::from_str(body_of(&plugin.get(path))).unwrap();
    for status in [command("status -o json"), route("/status")] {
        assert_offered(&["plan", "status"], &json_fields(&status));
    }
    for observation in [
        command("explain onnx --seconds 0.1 -o json"),
        command("top --seconds 0.1 -o json"),
        route("/observe?namespace=ml&pod=onnx&container=main&seconds=0.1"),
    ] {
        assert_offered(&["plan", "status", "observe"], &json_fields(&observation));
    }
}

/// Threads and the scheduler's figures need a real node, so a socket replays what the release answered
/// on one. The guest test of upgrades checks that this build measures them too.
fn replayed(command: &str, recorded: &'static str) -> BTreeSet<String> {
    let folder = TempDir::new().unwrap();
    let listener = UnixListener::bind(folder.path().join("admin.sock")).unwrap();
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            BufReader::new(&client).lines().map_while(Result::ok).find(String::is_empty);
            write!(client, "HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n{recorded}").unwrap();
        }
    });
    json_fields(&json_of(temper().args([command, "-o", "json", "--run-dir"]).arg(folder.path())))
}

#[test]
fn no_field_of_a_real_nodes_answers_is_dropped() {
    let status = replayed("status", include_str!("../released/status.json"));
    assert_offered(&["plan", "status", "status on a node"], &status);
    let observation = replayed("top", include_str!("../released/observe.json"));
    assert_offered(&["plan", "status", "observe", "observe on a node"], &observation);
}

#[test]
fn every_metric_keeps_its_type_and_labels() {
    let (plugin, _runtime) = plugin_with_a_demoted_owner();
    let series = metric_series(body_of(&plugin.get("/metrics")));
    let series = series.iter().map(|line| line.trim_start_matches("# ").to_owned()).collect();
    assert_offered(&["metrics"], &series);
}

fn status_code(mut socket: impl Read + Write, route: &str, body: &str) -> String {
    let headers = format!("content-type: application/json\r\ncontent-length: {}", body.len());
    socket.write_all(format!("{route} HTTP/1.0\r\n{headers}\r\n\r\n{body}").as_bytes()).unwrap();
    let mut response = String::new();
    socket.read_to_string(&mut response).unwrap();
    response.split(' ').nth(1).unwrap().into()
}

#[test]
fn every_route_answers() {
    let (plugin, _runtime) = plugin_with_a_demoted_owner();
    for line in listed("routes on the admin socket") {
        let (route, body) = line.split_once(" < ").unwrap_or((line, ""));
        let socket = UnixStream::connect(plugin.path("run/admin.sock")).unwrap();
        assert_eq!(status_code(socket, route, body), "200", "{line}");
    }

    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    fs::write(plugin.path("config"), format!("metricsAddress: {address}")).unwrap();
    for route in listed("routes on TCP") {
        let socket = eventually(|| TcpStream::connect(address).ok());
        assert_eq!(status_code(socket, route, ""), "200", "{route}");
    }
}

#[test]
fn the_nodes_annotations_set_its_mode_and_its_labels_show_it() {
    for (key, value, mode) in
        [("mode.temper.nri.io", "tiers", "tiers"), ("safe-mode.temper.nri.io", "true", "safe")]
    {
        let (api, mut plugin) = (ApiServer::start(json!({key: value}), json!([])), Plugin::start());
        plugin.kill();
        api.restart(&mut plugin);
        let _runtime = plugin.synchronized(&[]);
        api.await_write("/metadata/labels/temper.nri.io~1mode", json!(mode));
        api.await_write("/metadata/labels/temper.nri.io~1scheduler", json!("off"));
    }
}

#[test]
fn events_keep_their_reasons() {
    let (api, mut plugin) = (ApiServer::start(json!({}), json!([])), Plugin::start());
    plugin.kill();
    api.restart(&mut plugin);
    let pods = [("placed", "high", 100), ("demoted", "critical", 8000), ("refused", "typo", 100)];
    let pods = pods.map(|(name, tier, millicores)| pod_with_uid(name, tier, millicores, ""));
    let _runtime = plugin.synchronized(&pods.concat());
    for reason in listed("reasons of Events") {
        api.await_write("/reason", json!(reason));
    }
}

/// This reads the schema, so that it needs no Helm. chart.rs shows that each value takes effect.
#[test]
fn the_charts_schema_has_every_value() {
    let schema = include_str!("../../packaging/chart/values.schema.json");
    let schema: Value = serde_json::from_str(schema).unwrap();
    for line in listed("chart values") {
        let path = line.split_once('=').unwrap().0;
        let pointer: String = path.split('.').map(|key| format!("/properties/{key}")).collect();
        assert!(schema.pointer(&pointer).is_some(), "the chart has lost the value {path}");
    }
}
