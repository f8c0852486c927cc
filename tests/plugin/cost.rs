//! What the plugin costs, against the mock runtime. These are measurements, not tests.

use std::{
    fs,
    thread::sleep,
    time::{Duration, Instant},
};

use crate::{
    FOUR_BY_TWO,
    mock::{Connection, Plugin, both},
};

const SAMPLES: usize = 1000;

#[test]
#[ignore = "a measurement: make bench-cost"]
fn a_hundred_idle_containers() {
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
    println!("{percent:.3}% of a CPU, {} KiB", plugin.resident_kib());
}

/// RunPodSandbox does no work, so it shows what the host's wake-ups cost.
const CALLS: [(&str, &str); 3] =
    [("CreateContainer", "normal"), ("CreateContainer", "critical"), ("RunPodSandbox", "normal")];

/// The median and p99 of each of `CALLS`, in milliseconds. They take turns.
fn reply_times(runtime: &mut Connection) -> [[f64; 2]; 3] {
    let mut times = CALLS.map(|_| Vec::new());
    for life in 0..SAMPLES {
        for ((method, tier), times) in CALLS.into_iter().zip(&mut times) {
            let event = both(&format!("{tier}-{life:056}"), tier, 2000, "");
            // Creations never come back to back, and the state file is written in between.
            sleep(Duration::from_millis(5));
            let began = Instant::now();
            runtime.call(method, &event);
            times.push(began.elapsed());
            runtime.call("StopContainer", &event);
        }
    }
    times.map(|mut times| {
        times.sort();
        [50, 99].map(|percentile| times[SAMPLES * percentile / 100].as_secs_f64() * 1e3)
    })
}

#[test]
#[ignore = "a measurement: make bench-cost"]
fn replies_on_nodes_of_every_size() {
    println!(
        "\n| CPUs | Containers | Median, ms | p99 | An owner's median | Its p99 | An empty call's p99 | Memory, MB |"
    );
    let large = "synthetic:package:2 numa:1 l3:12 core:8 pu:2";
    for (cpus, topology, owners, request) in [(8, FOUR_BY_TWO, 1, 2000), (384, large, 24, 8000)] {
        for containers in [50, 500, 5000] {
            let mut plugin = Plugin::start_on(topology);
            let resident = |number: usize| match number < owners {
                true => both(&format!("{number:064}"), "critical", request, ""),
                false => both(&format!("{number:064}"), ["normal", "low"][number % 2], 0, ""),
            };
            let listed: Vec<u8> = (0..containers).flat_map(resident).collect();
            let (mut runtime, _) = plugin.synchronized(&listed);
            let [[median, p99], [owner_median, owner_p99], [_, floor]] = reply_times(&mut runtime);
            let memory = plugin.resident_kib() as f64 * 1024e-6;
            println!(
                "| {cpus} | {containers} | {median:.2} | {p99:.2} | {owner_median:.2} | {owner_p99:.2} | {floor:.2} | {memory:.0} |"
            );
        }
    }
}
