//! A long life, against the mock runtime.

use std::{env, fs};

use crate::mock::{Connection, Plugin, both};

fn live(runtime: &mut Connection, lives: std::ops::Range<usize>) {
    for life in lives {
        let (name, tier) = (format!("pod-{life}"), ["critical", "low", "bad"][life % 3]);
        for method in ["CreateContainer", "StartContainer", "StopContainer", "RemoveContainer"] {
            runtime.call(method, &both(&name, tier, 2000, ""));
        }
    }
}

#[test]
fn memory_and_open_files_stay_flat() {
    let lives = env::var("TEMPER_LIFECYCLES").map_or(2000, |count| count.parse().unwrap());
    let mut plugin = Plugin::start();
    let (mut runtime, _) = plugin.synchronized(&both("steady", "normal", 100, ""));
    let mut after = |lives| {
        live(&mut runtime, lives);
        let files = fs::read_dir(format!("/proc/{}/fd", plugin.process.id())).unwrap().count();
        (plugin.resident_kib(), files)
    };
    let (early, late) = (after(0..lives / 4), after(lives / 4..lives));
    println!("KiB and files: {early:?}, then {late:?}");
    // Another thread may have a file open at that moment.
    assert!(late.0 <= early.0 + 2048 && late.1 <= early.1 + 3, "{early:?}, then {late:?}");
    assert_eq!(plugin.status("json").matches("\"tier\"").count(), 1);
}
