//! Who gets how much CPU time, on two CPUs.

use std::time::Instant;

use anyhow::{Result, ensure};
use temper_rig::{ContainerSpec, Guest, PodSpec, eventually, median};

use crate::support::{expect, mains, owner, pod, window};

pub fn high_keeps_its_cpu_against_background(guest: &Guest) -> Result<()> {
    guest.start_plugin("required")?;
    let neighbours = guest.run_neighbours(16, 75)?;
    let high = guest.run_pod(&pod("high", "high", "spin 2", 500))?;
    guest.start_spinners()?;
    // containerd's bursts of garbage collection land in one window or another, so take turns.
    let round = |_| {
        guest.freeze(&neighbours, true)?;
        let idle = guest.usage_of(&[high.main()], window())?[0];
        guest.freeze(&neighbours, false)?;
        Ok((idle, guest.usage_of(&[vec![high.main()], mains(&neighbours)].concat(), window())?))
    };
    let rounds = (0..window().div_ceil(2)).map(round).collect::<Result<Vec<_>>>()?;
    let idle = median(rounds.iter().map(|(idle, _)| *idle).collect());
    let typical = |index: usize| median(rounds.iter().map(|(_, usage)| usage[index]).collect());
    let usage: Vec<_> = (0..=neighbours.len()).map(typical).collect();
    expect("high keeps, % of its idle-node CPU", 100.0 * usage[0] / idle, 90.0..)?;
    expect(
        "the slowest neighbour gets, µs a second",
        1000.0 * usage[1..].iter().copied().fold(f64::MAX, f64::min),
        1.0..,
    )?;
    expect("the neighbours together get, m", usage[1..].iter().sum(), 10.0..60.0)?;

    guest.stop_plugin()?;
    // The default scheduler takes some seconds to learn how busy the neighbours are.
    eventually(|| {
        let kept = 100.0 * guest.usage_of(&[high.main()], window())?[0] / idle;
        expect("without the plugin it keeps, %", kept, ..60.0)
    })
}

fn expect_near(what: &str, value: f64, target: i64) -> Result<()> {
    expect(&format!("{what}, m"), value, target as f64 * 0.85..target as f64 * 1.1)
}

pub fn limits_hold(guest: &Guest) -> Result<()> {
    guest.start_plugin("required")?;
    let limited = |threads, limit| {
        ContainerSpec::new(&format!("spin {threads}"), 100)
            .limit(limit)
            .in_pod(&format!("t{threads}"), "normal")
    };
    let pods = guest.run_pods(&[limited(2, 200), limited(16, 1500)])?;
    let usage = guest.usage_of(&mains(&pods), window())?;
    expect_near("2 threads, limit 200m", usage[0], 200)?;
    expect_near("16 threads, limit 1500m", usage[1], 1500)?;

    guest.resize(&pods[1], 100, Some(200))?;
    guest.resize(&pods[0], 100, Some(1500))?;
    let usage = guest.usage_of(&mains(&pods), window())?;
    expect_near("2 threads, resized to 1500m", usage[0], 1500)?;
    expect_near("16 threads, resized to 200m", usage[1], 200)?;
    expect(
        "throttled, s",
        guest.status()?["containers"][0]["throttledSeconds"].as_f64().unwrap_or(0.0),
        1.0..,
    )
}

pub fn pod_and_unit_limits_hold(guest: &Guest) -> Result<()> {
    guest.start_plugin("required")?;
    let containers = vec![ContainerSpec::new("spin 2", 100), ContainerSpec::new("spin 8", 100)];
    let pod = guest.run_pod(&PodSpec {
        name: "pair".into(),
        containers,
        limit: Some(700),
        ..PodSpec::default()
    })?;
    guest.sh("systemd-run -q --collect -u quota -p CPUQuota=30% load spin 4; sleep 3")?;
    let usage = guest.usage(
        &[&pod.cgroup, "/sys/fs/cgroup/system.slice/quota.service", &pod.main().cgroup],
        window(),
    )?;
    expect_near("a pod of two containers, limit 700m", usage[0], 700)?;
    expect_near("a unit, CPUQuota=30%", usage[1], 300)?;
    expect("the pod's smaller container, m", usage[2], 200.0..500.0)
}

pub fn an_owner_leaves_its_sidecar_its_limit(guest: &Guest) -> Result<()> {
    guest.start_plugin("required")?;
    // A pod limit below the sum of the containers' is the hard case.
    let mut spec = PodSpec {
        limit: Some(1200),
        ..owner("pair", "spin 4", 1000).annotate("tier/container.c1", "normal")
    };
    spec.containers.push(ContainerSpec::new("spin 2", 300).guaranteed());
    let pod = guest.run_pod(&spec)?;
    let usage = guest.usage_of(&[&pod.containers[0], &pod.containers[1]], window())?;
    expect_near("the owner of one CPU", usage[0], 1000)?;
    expect_near("its sidecar, left 200m by the pod's limit", usage[1], 200)
}

pub fn shares_split_the_surplus(guest: &Guest) -> Result<()> {
    guest.start_plugin("required")?;
    let large = guest.run_pod(&pod("large", "normal", "spin 2", 300))?;
    for threads in [2, 64] {
        let small = guest.run_pod(&pod(
            &format!("small{threads}"),
            "normal",
            &format!("spin {threads}"),
            100,
        ))?;
        let usage = guest.usage_of(&[large.main(), small.main()], window())?;
        expect(
            &format!("300m against 100m with {threads} threads, % of 3:1"),
            100.0 * usage[0] / usage[1] / 3.0,
            75.0..125.0,
        )?;
        guest.stop_container(small.main())?;
    }
    Ok(())
}

pub fn nice_orders_threads_inside_a_container(guest: &Guest) -> Result<()> {
    guest.start_plugin("required")?;
    let pod = guest.run_pod(&pod("mixed", "normal", "idle", 500))?;
    let times = guest.probe(pod.main(), "work 5 0 0 5 5")?;
    // The kernel's weights for nice 0 and 5 are 1024 and 335.
    expect("nice 0 against nice 5, ratio", (times[0] + times[2]) / (times[4] + times[6]), 1.5..4.5)
}

pub fn requests_and_floors_hold_against_high(guest: &Guest) -> Result<()> {
    guest.start_plugin("required")?;
    let specs = [
        pod("normal", "normal", "spin 2", 500),
        pod("tiny", "normal", "spin 1", 10),
        pod("high", "high", "spin 4", 500),
    ];
    let pods = guest.run_pods(&specs)?;
    guest.sh("systemd-run -q --collect -u busy load spin 2")?;
    let usage = guest.usage(
        &[&pods[0].cgroup, &pods[1].cgroup, &pods[2].cgroup, "/sys/fs/cgroup/system.slice"],
        window(),
    )?;
    expect("normal, request 500m, m", usage[0], 425.0..700.0)?;
    expect("normal, request 10m, by the floor, m", usage[1], 30.0..150.0)?;
    expect("high, m", usage[2], 650.0..)?;
    expect("outside pods, systemRequest 500m, m", usage[3], 425.0..700.0)?;

    let began = Instant::now();
    ensure!(
        guest.sh("ctr -n k8s.io tasks list -q")?.lines().count() == 6,
        "containerd lost a task"
    );
    expect("ssh and containerd answer in, s", began.elapsed().as_secs_f64(), ..60.0)
}

pub fn a_pinned_container_gets_its_cpu(guest: &Guest) -> Result<()> {
    guest.start_plugin("required")?;
    let pods = guest.run_pods(&[
        pod("pinned", "high", "spin 1 --pin 1", 100),
        pod("noise", "background", "spin 8", 500),
    ])?;
    let usage = guest.usage_of(&mains(&pods), window())?;
    expect("high, pinned, m", usage[0], 850.0..)?;
    expect("background, on the other CPU, m", usage[1], 750.0..)
}
