//! What the plugin costs over time, against the mock runtime.

use std::{env, fs, thread::sleep, time::Duration};

use crate::mock::{Connection, Plugin, both};

fn resident_kib(plugin: &Plugin) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", plugin.process.id())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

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
        (resident_kib(&plugin), files)
    };
    let (early, late) = (after(0..lives / 4), after(lives / 4..lives));
    println!("KiB and files: {early:?}, then {late:?}");
    // Another thread may have a file open at that moment.
    assert!(late.0 <= early.0 + 2048 && late.1 <= early.1 + 3, "{early:?}, then {late:?}");
    assert_eq!(plugin.status("json").matches("\"tier\"").count(), 1);
}

#[test]
#[ignore = "a measurement: make bench-cost"]
fn cost_of_a_hundred_containers() {
    let mut plugin = Plugin::start();
    let listed: Vec<u8> =
        (0..100).flat_map(|n| both(&format!("pod-{n}"), "normal", 10, "")).collect();
    let _runtime = plugin.synchronized(&listed);
    let cpu_seconds = || {
        let stat = fs::read_to_string(format!("/proc/{}/stat", plugin.process.id())).unwrap();
        let ticks = stat.split(' ').skip(13).take(2).map(|ticks| ticks.parse::<f64>().unwrap());
        ticks.sum::<f64>() / rustix::param::clock_ticks_per_second() as f64
    };
    let (before, scrapes) = (cpu_seconds(), 12);
    for _ in 0..scrapes {
        sleep(Duration::from_secs(15));
        assert_eq!(plugin.get("/metrics").matches("temper_container_tier{").count(), 100);
    }
    let percent = 100.0 * (cpu_seconds() - before) / f64::from(15 * scrapes);
    println!("{percent:.3}% of a CPU, {} KiB", resident_kib(&plugin));
}
