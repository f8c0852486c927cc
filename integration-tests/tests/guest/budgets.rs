//! Who gets how much CPU time, on two CPUs.

use anyhow::{Result, ensure};
use temper_rig::{ContainerSpec, Guest, PodSpec};

use crate::support::{
    BY_ITS_PROCESS, WINDOW, expect, expect_near, expect_unloads, mains, number, owner, pod,
};

pub fn high_keeps_its_cpu_against_background(guest: &Guest) -> Result<()> {
    let neighbours = guest.run_neighbours(16, 75)?;
    let high = guest.run_pod(&pod("high", "high", "spin 2", 500))?;
    let idle = guest.usage_of(&[high.main()], WINDOW)?[0];
    guest.start_spinners()?;
    // The floor of 20m gives each neighbour a slice about every third second.
    let usage = guest.usage_of(&[vec![high.main()], mains(&neighbours)].concat(), 8)?;
    expect("high keeps, % of its idle-node CPU", 100.0 * usage[0] / idle, 97.0..101.0)?;
    let slowest = usage[1..].iter().copied().fold(f64::MAX, f64::min);
    expect("the slowest neighbour gets, m", slowest, 0.3..)?;
    expect("the neighbours together get, m", usage[1..].iter().sum(), 17.0..23.0)?;

    guest.stop_plugin()?;
    let kept = 100.0 * guest.usage_of(&[high.main()], WINDOW)?[0] / idle;
    expect("without the plugin it keeps, %", kept, ..50.0)?;
    expect_unloads(guest, &[BY_ITS_PROCESS])
}

pub fn high_preempts_as_it_wakes(guest: &Guest) -> Result<()> {
    let pods = guest.run_pods(&[
        pod("high", "high", "idle", 500),
        pod("noise", "background", "spin 8", 1000),
    ])?;
    // If it waited for the end of a neighbour's slice, this would be milliseconds.
    expect("its wake-up p99, µs", guest.latency(pods[0].main(), WINDOW, 1700, 100)?.p99, ..100.0)
}

pub fn an_idle_background_pod_answers_its_probes_on_a_full_node(guest: &Guest) -> Result<()> {
    let pods = guest.run_pods(&[
        pod("probed", "background", "idle", 0),
        pod("noise", "background", "spin 4", 1000),
        pod("high", "high", "spin 4", 500),
    ])?;
    // Each wake-up stands for an HTTP probe that takes 1 ms to answer. A probe may take a second.
    let late = guest.latency(pods[0].main(), WINDOW, 200_000, 1000)?.p99 / 1000.0;
    // The floor is 20m here. Its busy neighbour can take a slice of it on both CPUs at once, which
    // takes 75 ms to earn back, and this container's own two slices take as long.
    expect("its wake-up p99, ms", late, ..200.0)
}

pub fn limits_hold(guest: &Guest) -> Result<()> {
    let limited = |threads, limit| {
        ContainerSpec::new(&format!("spin {threads}"), 100)
            .limit(limit)
            .in_pod(&format!("t{threads}"), "normal")
    };
    let pods = guest.run_pods(&[limited(2, 200), limited(16, 1500)])?;
    let usage = guest.usage_of(&mains(&pods), WINDOW)?;
    expect_near("2 threads, limit 200m, m", usage[0], 200.0)?;
    expect_near("16 threads, limit 1500m, m", usage[1], 1500.0)?;

    guest.resize(&pods[1], 100, Some(200))?;
    guest.resize(&pods[0], 100, Some(1500))?;
    // NRI says nothing of a pod's own limit, and the plugin reads those only once a second.
    guest.sh("sleep 1.5")?;
    let usage = guest.usage_of(&mains(&pods), WINDOW)?;
    expect_near("2 threads, resized to 1500m, m", usage[0], 1500.0)?;
    expect_near("16 threads, resized to 200m, m", usage[1], 200.0)?;
    let throttled = number(&guest.status()?["containers"][0]["throttledSeconds"])?;
    expect("throttled, s", throttled, 1.0..)
}

/// The kernel can leave time out of cpu.stat, so this judges by the work that gets done.
pub fn a_limit_holds_by_work_done(guest: &Guest) -> Result<()> {
    let limited = ContainerSpec::new("idle", 100).limit(100).in_pod("limited", "normal");
    let pods = guest.run_pods(&[pod("free", "normal", "idle", 100), limited])?;
    let work = |container, load: &str| -> Result<f64> {
        Ok(guest.probe(container, load)?.iter().skip(1).step_by(2).sum())
    };
    let of_one_cpu = work(pods[0].main(), "work 1 0")?;
    let done = work(pods[1].main(), &format!("work 10{}", " 0".repeat(16)))? / 10.0;
    // Starting the threads and switching between them come out of the limit too.
    expect("16 threads, limit 100m, do the work of, m", 1000.0 * done / of_one_cpu, 90.0..103.0)
}

pub fn pod_and_unit_limits_hold(guest: &Guest) -> Result<()> {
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
        WINDOW,
    )?;
    expect_near("a pod of two containers, limit 700m, m", usage[0], 700.0)?;
    expect_near("a unit, CPUQuota=30%, m", usage[1], 300.0)?;
    expect_near("the container with fewer threads, m", usage[2], 350.0)
}

pub fn an_owner_leaves_its_sidecar_its_limit(guest: &Guest) -> Result<()> {
    // A pod limit below the sum of the containers' is the hard case.
    let mut spec = PodSpec {
        limit: Some(1200),
        ..owner("pair", "spin 4", 1000).annotate("tier/container.c1", "normal")
    };
    spec.containers.push(ContainerSpec::new("spin 2", 300).guaranteed());
    let pod = guest.run_pod(&spec)?;
    let usage = guest.usage_of(&[&pod.containers[0], &pod.containers[1]], WINDOW)?;
    expect_near("the owner of one CPU, m", usage[0], 1000.0)?;
    expect_near("its sidecar, left 200m by the pod's limit, m", usage[1], 200.0)
}

pub fn shares_split_the_surplus(guest: &Guest) -> Result<()> {
    let large = guest.run_pod(&pod("large", "normal", "spin 2", 300))?;
    for threads in [2, 64] {
        let small = guest.run_pod(&pod(
            &format!("small{threads}"),
            "normal",
            &format!("spin {threads}"),
            100,
        ))?;
        let usage = guest.usage_of(&[large.main(), small.main()], WINDOW)?;
        expect_near(&format!("300m over 100m with {threads} threads"), usage[0] / usage[1], 3.0)?;
        guest.stop_container(small.main())?;
    }
    Ok(())
}

pub fn nice_orders_threads_inside_a_container(guest: &Guest) -> Result<()> {
    let pod = guest.run_pod(&pod("mixed", "normal", "idle", 500))?;
    let times = guest.probe(pod.main(), "work 5 0 0 5 5")?;
    // The kernel's weights for nice 0 and 5 are as 3.05 to 1.
    let ratio = (times[0] + times[2]) / (times[4] + times[6]);
    expect_near("nice 0 over nice 5", ratio, 3.05)
}

pub fn requests_and_floors_hold_against_high(guest: &Guest) -> Result<()> {
    let specs = [
        pod("normal", "normal", "spin 2", 500),
        pod("tiny", "normal", "spin 1", 10),
        pod("high", "high", "spin 4", 500),
    ];
    let pods = guest.run_pods(&specs)?;
    guest.sh("systemd-run -q --collect -u busy load spin 2")?;
    let usage = guest.usage(
        &[&pods[0].cgroup, &pods[1].cgroup, &pods[2].cgroup, "/sys/fs/cgroup/system.slice"],
        WINDOW,
    )?;
    expect_near("normal, request 500m, m", usage[0], 500.0)?;
    // A floor cannot be saved up, so what it earns while no slice ends is lost: up to a third.
    expect("normal, request 10m, with the floor of 100m, m", usage[1], 55.0..113.0)?;
    expect("high, m", usage[2], 880.0..955.0)?;
    // Kernel threads take their part of that too.
    expect("outside pods, systemRequest 500m, m", usage[3], 470.0..515.0)?;

    // The runtime shares the system's request with two spinners, and must still answer.
    let tasks = guest.sh("timeout 20 ctr -n k8s.io tasks list -q")?;
    ensure!(tasks.lines().count() == 6, "containerd lost a task");
    Ok(())
}

pub fn a_pinned_container_gets_its_cpu(guest: &Guest) -> Result<()> {
    let pods = guest.run_pods(&[
        pod("pinned", "high", "spin 1 --pin 1", 100),
        pod("noise", "background", "spin 8", 500),
    ])?;
    let usage = guest.usage_of(&mains(&pods), WINDOW)?;
    expect("high, pinned, m", usage[0], 970.0..)?;
    expect("background, on the other CPU, m", usage[1], 950.0..)
}

pub fn a_burst_is_saved_up_beside_the_quota(guest: &Guest) -> Result<()> {
    let pod =
        guest.run_pod(&ContainerSpec::new("idle", 100).limit(500).in_pod("bursty", "normal"))?;
    let cpu_time_in_a_second = || {
        guest.sh("sleep 1.5")?;
        anyhow::Ok(guest.probe(pod.main(), "work 1 0")?[0])
    };
    let without = cpu_time_in_a_second()?;
    guest.sh(&format!("echo 50000 >{}/cpu.max.burst", pod.main().cgroup))?;
    expect("what a burst of 50 ms adds, ms", cpu_time_in_a_second()? - without, 40.0..60.0)
}
