//! Where threads run.

use anyhow::{Result, ensure};
use temper_rig::{Container, ContainerSpec, Guest};

use crate::support::{expect, expect_cpus, expect_output, mains, owner, pod, window};

pub fn hot_threads_spread_over_cores(guest: &Guest) -> Result<()> {
    guest.start_plugin("required")?;
    let neighbours = guest.run_neighbours(8, 75)?;
    let owner = guest.run_pod(&owner("owner", "spin 3", 3000))?;
    expect(
        "alone, % of samples on three cores",
        100.0 * guest.share_spread(owner.main(), 3, window())?,
        80.0..,
    )?;
    guest.start_spinners()?;
    expect("with 8 neighbours, %", 100.0 * guest.share_spread(owner.main(), 3, window())?, 80.0..)?;
    expect("the neighbours get, m", guest.usage_of(&mains(&neighbours), 3)?.iter().sum(), 100.0..)
}

fn cpus_visited(guest: &Guest, container: &Container) -> Result<Vec<usize>> {
    Ok(guest.probe(container, "roam 2 12")?.iter().map(|&cpu| cpu as usize).collect())
}

pub fn strangers_stay_off_owned_cores(guest: &Guest) -> Result<()> {
    guest.start_plugin("required")?;
    let owner = guest.run_pod(&owner("owner", "idle", 4000))?;
    // Its cpuset holds every CPU, so only the fence can keep it out.
    let unmanaged =
        guest.run_pod(&pod("unmanaged", "high", "idle", 500).annotate("ignore", "true"))?;
    expect_cpus(guest, &[(&unmanaged, "0-7")])?;
    let visited = cpus_visited(guest, unmanaged.main())?;
    ensure!(visited == [0, 1, 6, 7], "a container ran on {visited:?}");
    let visited = guest.sh("load roam 2 12")?;
    ensure!(visited == "0 1 6 7", "a process outside pods ran on {visited}");
    let visited = cpus_visited(guest, owner.main())?;
    ensure!((2..6).all(|cpu| visited.contains(&cpu)), "the owner ran on {visited:?}");

    // The one exception: an affinity that leaves no choice, even beside a busy owner.
    guest.sh(&owner.main().background_command("spin 4"))?;
    expect_output(guest, "taskset -c 3 load roam 1 2", "3")
}

pub fn idle_cores_are_lent(guest: &Guest) -> Result<()> {
    guest.start_plugin("required")?;
    let owner = guest
        .run_pod(&owner("owner", "latency 9999 10000 2000", 1000).annotate("lend-idle", "true"))?;
    let pods = guest.run_pods(&[
        pod("noise", "background", "spin 8", 75),
        pod("normal", "normal", "idle", 75),
    ])?;
    expect_cpus(guest, &[(&owner, "1"), (&pods[0], "0-1"), (&pods[1], "0")])?;
    let usage = guest.usage_of(&[owner.main(), pods[0].main()], window())?;
    expect("the owner uses, m", usage[0], 150.0..300.0)?;
    // Counts the shared CPU as all the borrower's, which understates what it borrowed.
    expect(
        "background gets, % of the owner's idle time",
        100.0 * (usage[1] - 1000.0) / (1000.0 - usage[0]),
        60.0..,
    )
}

pub fn a_lent_core_is_cleared_whole(guest: &Guest) -> Result<()> {
    guest.start_plugin("required")?;
    let owner = guest.run_pod(
        &owner("owner", "idle", 2000)
            .annotate("lend-idle", "true")
            .annotate("placement", "confined"),
    )?;
    let noise = guest.run_pod(&pod("noise", "background", "idle", 75))?;
    let visited = cpus_visited(guest, noise.main())?;
    ensure!(
        visited.contains(&2) && visited.contains(&3),
        "with the owner idle, the borrower ran on {visited:?}"
    );

    guest.sh(&format!("{} sleep 2", owner.main().background_command("spin 1")))?;
    let visited = cpus_visited(guest, noise.main())?;
    ensure!(
        visited == [0, 1, 4, 5, 6, 7],
        "with one thread of the owner busy, the borrower ran on {visited:?}"
    );
    Ok(())
}

pub fn work_and_tiers_cross_domains(guest: &Guest) -> Result<()> {
    guest.start_plugin("required")?;
    let mut systemd = pod("noise", "background", "idle", 500);
    systemd.systemd_driver = true;
    let limited = ContainerSpec::new("idle", 100).limit(300).in_pod("limited", "high");
    let pods = guest.run_pods(&[pod("high", "high", "idle", 100), systemd, limited])?;
    let visited = cpus_visited(guest, pods[1].main())?;
    ensure!(visited == [0, 1, 2, 3], "alone, it ran on {visited:?}");

    for pod in pods.iter().rev() {
        guest.sh(&pod.main().background_command("spin 4"))?;
    }
    let usage = guest.usage_of(&mains(&pods), window())?;
    expect(
        "background's part of the CPU time, %",
        100.0 * usage[1] / usage.iter().sum::<f64>(),
        0.1..8.0,
    )?;
    expect("a limit of 300m over two NUMA nodes, m", usage[2], 200.0..350.0)
}
