//! Past each stated limit comes a quick, clear refusal, under a cap on memory and CPU time.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    os::unix::net::UnixStream,
    process::Command,
    time::Duration,
};

use tempfile::TempDir;

use crate::{
    FOUR_BY_TWO,
    mock::{Plugin, at, container, eventually, field, pod},
    temper,
};

const CAPS: [&str; 2] = ["--data=1000000000", "--cpu=60"];

fn refusal_of(manifest: &str) -> String {
    let mut capped = Command::new("prlimit");
    capped.args(CAPS).arg(temper().get_program());
    capped.args(["plan", "--config", "/dev/null", "--topology", FOUR_BY_TWO, manifest]);
    let output = capped.output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(2), "{message}");
    message
}

fn capped_plugin() -> Plugin {
    let plugin = Plugin::start();
    let pid = format!("--pid={}", plugin.process.id());
    assert!(Command::new("prlimit").args(CAPS).arg(pid).status().unwrap().success());
    plugin
}

#[test]
fn an_endless_file_is_refused() {
    assert!(refusal_of("/dev/zero").contains("larger than 64 MiB"));
}

#[test]
fn deep_nesting_and_alias_bombs_are_refused() {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("input");
    let level = |n: usize| format!("a{n}: &a{n} [{}]\n", format!("*a{}, ", n - 1).repeat(9));
    let bomb = "a0: &a0 x\n".to_owned() + &(1..12).map(level).collect::<String>();
    let (wide, deep) = (format!("a: &a {}\n", "x".repeat(1 << 20)), "over 64 levels deep");
    for (text, cause) in [
        (bomb, "too large"),
        (format!("{wide}b: [{}]", "*a, ".repeat(100_000)), "too large"),
        ("[".repeat(100_000), deep),
        ("- ".repeat(100_000), deep),
    ] {
        fs::write(&file, text).unwrap();
        let message = refusal_of(file.to_str().unwrap());
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn an_oversized_message_ends_the_connection_and_nothing_else() {
    let mut plugin = capped_plugin();
    let (mut runtime, _) = plugin.synchronized(&[]);
    // A frame that claims 4 GiB, and starts a message of 64 MiB and a byte.
    runtime.0.write_all(b"\0\0\0\x01\xff\xff\xff\xff\x04\0\0\x01\0\0\0\x01\x01\0").unwrap();
    assert_eq!(plugin.synchronized(&[]).0.create("a", "normal", 0).0, "0-7");
    plugin.log_with("a message of 67108865 bytes; the most is 67108864");
}

#[test]
fn huge_annotations_get_a_short_complaint() {
    let mut plugin = capped_plugin();
    let (mut runtime, _) = plugin.synchronized(&[]);
    let huge = "x".repeat(1 << 18);
    let annotation = |key: &str| field(6, [field(1, key), field(2, &huge)].concat());
    let keys = ["profile", "threads", "placement", &huge].map(|key| format!("{key}.temper.nri.io"));
    let pod = [pod("a", &huge), keys.iter().flat_map(|key| annotation(key)).collect()].concat();
    let event = [field(1, pod), field(2, container("a", 2000, ""))].concat();
    assert_eq!(at(&runtime.call("CreateContainer", &event), &[1, 6, 2, 2, 6]), [b"0-7"]);
    let log = plugin.log_with("ignored");
    assert!(log.matches("ignored").count() == 5 && log.len() < 4096, "{log}");
}

#[test]
fn idle_http_connections_hold_up_neither_the_runtime_nor_others_for_long() {
    let mut plugin = capped_plugin();
    let (mut runtime, _) = plugin.synchronized(&[]);
    let connect = |_| eventually(|| UnixStream::connect(plugin.path("run/admin.sock")).ok());
    let mut idlers: Vec<_> = (0..100).map(connect).collect();
    assert_eq!(runtime.create("a", "normal", 0).0, "0-7");
    let files = fs::read_dir(format!("/proc/{}/fd", plugin.process.id())).unwrap().count();
    assert!(files < 100, "it has {files} files open");

    assert!(plugin.get("/readyz").ends_with("ok\n"));
    idlers[0].set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    idlers[0].read_to_end(&mut Vec::new()).unwrap();
}

#[test]
fn a_probe_is_answered_before_idle_clients_time_out() {
    let plugin = Plugin::start();
    let port = plugin.serve_metrics("127.0.0.1");
    let idlers: Vec<_> =
        (0..200).map(|_| TcpStream::connect(("127.0.0.1", port)).unwrap()).collect();
    assert!(plugin.get_from(("127.0.0.1", port), "/healthz").ends_with("ok\n"));
    // A probe that waits its turn gets it from a time-out, and those come 64 at a time.
    let is_open = |idler: &&TcpStream| {
        idler.set_nonblocking(true).unwrap();
        idler.peek(&mut [0]).is_err()
    };
    assert_eq!(idlers.iter().filter(is_open).count(), 63);
}
