//! Trials that are scored by a metric, which a mock pod serves on the loopback.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    process::{Command, Stdio},
    thread,
};

use serde_json::Value;

use crate::mock::{Plugin, both, eventually};

/// Each request adds an observation, which is half as long while anything is on trial. Gives the
/// flags that score by it.
fn serve_latency(plugin: &Plugin) -> String {
    let (listener, mut status) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), plugin.client(&["status"]));
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        let mut sum = 0.0;
        for (count, mut client) in listener.incoming().flatten().enumerate() {
            BufReader::new(&client).lines().map_while(Result::ok).find(String::is_empty);
            let Ok(status) = status.output() else { return };
            sum += if String::from_utf8_lossy(&status.stdout).contains("on trial") {
                0.25
            } else {
                0.5
            };
            let page =
                format!("latency_sum{{model=\"a\"}} {sum}\nlatency_count{{model=\"a\"}} {count}\n");
            let _ = write!(client, "HTTP/1.0 200 OK\r\n\r\n{page}");
        }
    });
    format!("--from=http://{address}/metrics --lower-is-better --warm-up=0 --seconds=1 --rounds=6")
}

fn command(plugin: &Plugin, line: &str) -> Command {
    plugin.client(&line.split(' ').collect::<Vec<_>>())
}

fn files(plugin: &Plugin) -> usize {
    fs::read_dir(plugin.path("")).unwrap().count()
}

#[test]
fn a_tier_is_scored_by_a_metric_with_an_interval() {
    let mut plugin = Plugin::start();
    let _runtime = plugin.synchronized(&both("web", "normal", 1000, ""));
    let flags = serve_latency(&plugin);
    let trial =
        |more: &str| command(&plugin, &format!("trial web {flags} {more}")).output().unwrap();

    let record: Value =
        serde_json::from_slice(&trial("--metric=latency --tier=high -o=json").stdout).unwrap();
    assert_eq!(
        record["gains"][0],
        serde_json::json!({"arm": 1, "mean": 0.5, "interval": [0.5, 0.5]})
    );
    assert!(record["kept"] == 1 && plugin.status("table").contains("normal by annotation"));
    for (mistake, message) in [
        ("--metric=latenzy_sum --tier=high", r#"the nearest name there is "latency_sum""#),
        ("--metric=rate(latency) --tier=high", "give NAME"),
        ("--metric=latency --tier=normal", "it is normal already"),
    ] {
        let output = trial(mistake);
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(2) && stderr.contains(message), "{stderr}");
    }
}

#[test]
fn refine_by_a_metric_prints_the_winner_and_writes_no_file() {
    let mut plugin = Plugin::start();
    let _runtime = plugin.synchronized(&both("web", "high", 1000, ""));
    let line = format!("profile refine web --try=onnx --metric=latency {}", serve_latency(&plugin));
    let before = files(&plugin);
    let printed = String::from_utf8(command(&plugin, &line).output().unwrap().stdout).unwrap();
    assert!(printed.contains("+50.0% to +50.0%") && printed.contains("name: onnx"), "{printed}");
    assert_eq!(files(&plugin), before);
}

#[test]
fn an_interrupted_trial_leaves_the_container_in_its_own_tier() {
    let mut plugin = Plugin::start();
    // In this mode no cpuset changes, so the mock runtime has nothing to answer.
    fs::write(plugin.path("config"), "mode: tiers").unwrap();
    let _runtime = plugin.synchronized(&both("web", "normal", 2000, ""));
    eventually(|| plugin.status("table").contains("mode tiers").then_some(()));
    let line = format!("trial web --tier=critical --metric=latency {}", serve_latency(&plugin));
    for signal in ["INT", "HUP", "KILL"] {
        let mut trial = command(&plugin, &line).stderr(Stdio::null()).spawn().unwrap();
        eventually(|| plugin.status("table").contains("critical on trial").then_some(()));
        Command::new("kill").args(["-s", signal, &trial.id().to_string()]).status().unwrap();
        assert!(!trial.wait().unwrap().success());
        eventually(|| plugin.status("table").contains("normal by annotation").then_some(()));
    }
}
