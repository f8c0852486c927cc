//! `make bench-scheduler`: wake-up latency and overhead, as ratios from interleaved runs.

use std::{cell::RefCell, time::Instant};

use anyhow::Result;
use clap::Parser;
use temper_rig::{
    Container, ContainerSpec, Guest, Machine, Pod, PodSpec, median, step, table, with_retries,
};

#[derive(Parser)]
struct Arguments {
    #[arg(long, default_value = "newest")]
    kernel: String,
    #[arg(long, default_value_t = 5)]
    rounds: usize,
    /// Run only the scenarios whose names contain one of these
    filters: Vec<String>,
}

/// A figure from one arm, and the same from the arm that it is compared with.
struct Pair {
    what: &'static str,
    against: &'static str,
    ours: f64,
    theirs: f64,
}

/// Sets up its pods, and gives the pairs of each round.
type Scenario = fn(&Guest, usize) -> Result<Vec<Vec<Pair>>>;

const SCENARIOS: [(&str, Scenario); 6] = [
    ("wake-up", wake_up),
    ("throughput", throughput),
    ("start", start),
    ("agent", agent),
    ("lending", lending),
    ("cost", cost),
];
const SECONDS: u32 = 5;

fn main() -> Result<()> {
    let Arguments { kernel, rounds, filters } = Arguments::parse();
    let machine = Machine::new(&kernel, 2, 1);
    let mut slot = None;
    let mut rows = Vec::new();
    for (name, scenario) in SCENARIOS.into_iter().filter(|(name, _)| {
        filters.is_empty() || filters.iter().any(|filter| name.contains(filter))
    }) {
        let run = |guest: &Guest| {
            if name != "cost" {
                guest.make_timers_prompt()?;
            }
            guest.remove_all_pods()?;
            scenario(guest, rounds)
        };
        let results =
            step(&format!("measuring {name}"), || with_retries(&mut slot, &machine, name, run))?;
        for (index, Pair { what, against, .. }) in results.first().into_iter().flatten().enumerate()
        {
            let column = |value: fn(&Pair) -> f64| {
                results.iter().map(|round| value(&round[index])).collect::<Vec<_>>()
            };
            let ratios = column(|pair| pair.ours / pair.theirs);
            let (low, high) = ratios.iter().fold((f64::MAX, f64::MIN), |(low, high), &ratio| {
                (low.min(ratio), high.max(ratio))
            });
            rows.push(vec![
                what.to_string(),
                against.to_string(),
                format!("{:.0}", median(column(|pair| pair.ours))),
                format!("{:.0}", median(column(|pair| pair.theirs))),
                format!("{:.2} ({low:.2} to {high:.2})", median(ratios)),
            ]);
        }
    }
    println!("{}", table(&["Figure", "Against", "temper", "Other", "Ratio (range)"], rows));
    println!(
        "\nMedians of {rounds} interleaved rounds; {}, kernel {kernel}.",
        machine.provenance()
    );
    Ok(())
}

fn idle_container(guest: &Guest, tier: &str, request: i64) -> Result<Container> {
    Ok(guest.run_pod(&ContainerSpec::new("idle", request).in_pod(tier, tier))?.main().clone())
}

/// Measures under the default scheduler, then under ours.
fn both<T>(guest: &Guest, measure: impl Fn() -> Result<T>) -> Result<(T, T)> {
    guest.stop_plugin()?;
    let theirs = measure()?;
    guest.start_plugin("required")?;
    Ok((measure()?, theirs))
}

fn wake_up(guest: &Guest, rounds: usize) -> Result<Vec<Vec<Pair>>> {
    let neighbours = guest.run_neighbours(8, 150)?;
    let high = idle_container(guest, "high", 500)?;
    guest.start_spinners()?;
    let p99 = || Ok(guest.latency(&high, SECONDS, 3000, 200)?.p99);
    let set_idle = |value: u8| {
        guest.sh(&neighbours
            .iter()
            .map(|pod| format!("echo {value} >{}/cpu.idle\n", pod.cgroup))
            .collect::<String>())
    };
    let weights = format!(
        "for pod in {}; do echo 6 >$pod/cpu.weight; done",
        neighbours.iter().map(|pod| pod.cgroup.as_str()).collect::<Vec<_>>().join(" ")
    );
    let round = |_| {
        guest.stop_plugin()?;
        set_idle(1)?;
        let idle = p99()?;
        // Leaving cpu.idle resets the weight.
        set_idle(0).and_then(|_| guest.sh(&weights))?;
        // No scheduler can do better than this, so it shows what the machine itself adds.
        let realtime = high.command(&format!("latency {SECONDS} 3000 200"));
        let best = guest.sh(&format!("chrt -f -p 1 $$; {realtime} | cut -d' ' -f2"))?.parse()?;
        let (ours, theirs) = both(guest, p99)?;
        let what = "`high` wake-up p99 beside 8 spinners, µs";
        Ok(vec![
            Pair { what, against: "EEVDF", ours, theirs },
            Pair { what, against: "`cpu.idle`", ours, theirs: idle },
            Pair { what, against: "`SCHED_FIFO`", ours, theirs: best },
        ])
    };
    (0..rounds).map(round).collect()
}

fn throughput(guest: &Guest, rounds: usize) -> Result<Vec<Vec<Pair>>> {
    let container = idle_container(guest, "normal", 500)?;
    let rate = |load: &str| {
        Ok::<_, anyhow::Error>(guest.probe(&container, &format!("{load} {SECONDS}"))?[0])
    };
    let round = |_| {
        let (ours, theirs) = both(guest, || Ok([rate("ping-pong")?, rate("messages")?]))?;
        let names = ["Pipe ping-pong, round trips/s", "Hackbench-style, messages/s"];
        Ok((0..2)
            .map(|load| Pair {
                what: names[load],
                against: "EEVDF",
                ours: ours[load],
                theirs: theirs[load],
            })
            .collect())
    };
    (0..rounds).map(round).collect()
}

/// The milliseconds that a container takes to be created and started, and then to be removed.
fn live(guest: &Guest, sandbox: &mut Pod) -> Result<[f64; 2]> {
    let began = Instant::now();
    let container =
        guest.create_container(sandbox, &ContainerSpec::new("idle", 1000).guaranteed())?;
    guest.start_container(&container)?;
    let started = began.elapsed();
    guest.remove_container(&container)?;
    Ok([started, began.elapsed() - started].map(|taken| taken.as_secs_f64() * 1000.0))
}

fn sandbox(guest: &Guest, tier: &str) -> Result<Pod> {
    guest.create_sandbox(&ContainerSpec::new("idle", 1000).guaranteed().in_pod(tier, tier))
}

fn start(guest: &Guest, rounds: usize) -> Result<Vec<Vec<Pair>>> {
    let sandbox = RefCell::new(sandbox(guest, "normal")?);
    let typical = || {
        let starts = (0..7).map(|_| Ok(live(guest, &mut sandbox.borrow_mut())?[0]));
        starts.collect::<Result<_>>().map(median)
    };
    let round = |_| {
        let (ours, theirs) = both(guest, typical)?;
        Ok(vec![Pair {
            what: "Creating and starting a container, ms",
            against: "EEVDF",
            ours,
            theirs,
        }])
    };
    (0..rounds).map(round).collect()
}

fn agent(guest: &Guest, rounds: usize) -> Result<Vec<Vec<Pair>>> {
    guest.run_pod(&ContainerSpec::new("serve", 10).in_pod("agent", "normal"))?;
    let client = idle_container(guest, "high", 1000)?;
    let round = |_| {
        let (ours, theirs) =
            both(guest, || Ok(guest.probe(&client, &format!("ask {SECONDS} 4"))?[0]))?;
        Ok(vec![Pair {
            what: "Saturating `high` client of a 10m server, requests/s",
            against: "EEVDF",
            ours,
            theirs,
        }])
    };
    (0..rounds).map(round).collect()
}

fn lending(guest: &Guest, rounds: usize) -> Result<Vec<Vec<Pair>>> {
    guest.start_plugin("required")?;
    let noise = guest.run_pod(&ContainerSpec::new("spin 8", 75).in_pod("noise", "background"))?;
    let owner = guest
        .run_pod(&ContainerSpec::new("idle", 1000).guaranteed().in_pod("owner", "critical"))?;
    let p99 = |lend: bool, cpus: &str| {
        guest
            .write("/etc/temper/config.yaml", &format!("rules: [{{set: {{lendIdle: {lend}}}}}]"))?;
        temper_rig::eventually(|| {
            guest.sh(&format!("grep -x {cpus} {}/cpuset.cpus.effective", noise.main().cgroup))
        })?;
        Ok::<_, anyhow::Error>(guest.latency(owner.main(), 2 * SECONDS, 5000, 1000)?.p99)
    };
    let round = |_| {
        Ok(vec![Pair {
            what: "Wake-up p99 of an owner that lends, µs",
            against: "the fence",
            theirs: p99(false, "0")?,
            ours: p99(true, "0-1")?,
        }])
    };
    (0..rounds).map(round).collect()
}

fn cost(guest: &Guest, rounds: usize) -> Result<Vec<Vec<Pair>>> {
    guest.write("/etc/temper/config.yaml", "metricsAddress: 127.0.0.1:9477")?;
    guest.start_plugin("required")?;
    let containers = vec![ContainerSpec::new("idle", 10); 5];
    let pod = |number| PodSpec {
        name: format!("pod-{number}"),
        containers: containers.clone(),
        ..PodSpec::default()
    };
    guest.run_pods(&(0..20).map(pod).collect::<Vec<_>>())?;
    let (mut owner, mut other) = (sandbox(guest, "critical")?, sandbox(guest, "normal")?);
    let cpu_ms = || -> Result<f64> {
        Ok(guest.sh("awk '/usage_usec/ { print $2 / 1000 }' /sys/fs/cgroup/cpu.stat")?.parse()?)
    };
    let costs = |sandbox: &mut Pod| {
        let before = cpu_ms()?;
        let [start, end] = live(guest, sandbox)?;
        anyhow::Ok([start, end, cpu_ms()? - before])
    };
    let round = |_| {
        let scrapes = "for _ in 1 2 3 4; do sleep 7; busybox wget -qO /dev/null 127.0.0.1:9477/metrics; sleep 8; done";
        let figures = guest.sh(&format!(
            "({scrapes}) & load usage 60 /sys/fs/cgroup/system.slice/temper.service; wait $!
             awk '/VmRSS/ {{ print $2 * 1024 / 1e6 }}' /proc/$(pidof temper)/status"
        ))?;
        let figures = figures.lines().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
        let (ours, theirs) = (costs(&mut owner)?, costs(&mut other)?);
        let life = |index: usize, what| Pair {
            what,
            against: "a non-owner",
            ours: ours[index],
            theirs: theirs[index],
        };
        Ok(vec![
            life(0, "Starting an owner beside 100 containers, ms"),
            life(1, "Removing it, ms"),
            life(2, "The node's CPU time for one such crash, ms"),
            Pair {
                what: "The plugin's CPU with 100 containers, µs a second",
                against: "1% of a CPU",
                ours: figures[0] * 1000.0,
                theirs: 10_000.0,
            },
            Pair {
                what: "Its resident memory, MB",
                against: "40 MB",
                ours: figures[1],
                theirs: 40.0,
            },
        ])
    };
    (0..rounds).map(round).collect()
}
