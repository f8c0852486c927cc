//! Profiles and what the plugin observes, with synthetic loads.

use anyhow::{Result, ensure};
use temper_rig::{ContainerSpec, Guest, Pod, eventually};

use crate::support::{
    WINDOW, await_roles, expect, expect_cpus, expect_finding, expect_near, expect_output, note,
    number, owner, pod,
};

pub fn exclusive_threads_keep_a_core_each(guest: &Guest) -> Result<()> {
    let server = guest.run_pod(&owner("server", "spin 3", 3000).annotate("profile", "onnx"))?;
    expect_cpus(guest, &[(&server, "2-7")])?;
    let environment =
        format!("cat /proc/$(head -n 1 {}/cgroup.procs)/environ", server.main().cgroup);
    expect_output(guest, &environment, "OMP_NUM_THREADS=3\0")?;
    await_roles(guest, "server", "exclusive", 3)?;

    // Its other threads have nowhere to go but the siblings.
    let spread = std::thread::scope(|scope| {
        let spread = scope.spawn(|| guest.share_spread(server.main(), 3, WINDOW));
        guest.sh(&format!("sleep 1; {}", server.main().command("latency 2 5000 100")))?;
        spread.join().map_err(|_| anyhow::anyhow!("the sampler panicked"))?
    })?;
    expect("% of samples on three cores", 100.0 * spread, 97.0..)
}

pub fn stacking_is_found_and_idleness_too(guest: &Guest) -> Result<()> {
    check_stacking(guest, &guest.run_pod(&pod("stacked", "normal", "spin 2", 2000))?)
}

/// Compares the plugin's count of threads that share a core with /proc's. The pod must be named
/// `stacked`, and have two hot threads.
pub fn check_stacking(guest: &Guest, stacked: &Pod) -> Result<()> {
    guest.run_pod(&pod("sleepy", "normal", "latency 9999 50000 500", 500))?;
    let compare = |what: &str| {
        let observed = guest.explain("stacked", WINDOW)?;
        let sampled = 100.0 * guest.share_stacked(stacked.main(), 2, WINDOW)?;
        let counted = 100.0 * number(&observed["stackedShare"])?;
        note(format!("{what}, % stacked by the plugin and by /proc: {counted:.0}, {sampled:.0}"));
        ensure!((counted - sampled).abs() < 5.0, "they disagree");
        Ok(observed)
    };
    ensure!(expect_finding(&compare("free")?, "stacked-threads").is_err());
    expect_finding(&guest.explain("sleepy", WINDOW)?, "no-contention")?;
    guest.sh(&format!("taskset -apc 2-3 $(cat {}/cgroup.procs)", stacked.main().cgroup))?;
    let fix = expect_finding(&compare("on one core")?, "stacked-threads")?;
    ensure!(fix.contains("CPUs 2-3"), "{fix}");
    Ok(())
}

const CLASSES: &str = "
version: 1
name: classes
groups:
  - {name: quick, names: quick, class: latency}
  - {name: bulk, names: 'bulk*', class: yield}";

pub fn classes_order_threads_inside_a_container(guest: &Guest) -> Result<()> {
    let pods = guest.run_pods(&[
        pod("mixed", "normal", "spin 4 --name bulk", 1000).annotate("profile", "classes"),
        pod("peer", "normal", "idle", 1000),
    ])?;
    guest.write("/etc/temper/profiles/classes.yaml", CLASSES)?;
    await_roles(guest, "mixed", "yield", 4)?;
    guest.write("/etc/temper/profiles/classes.yaml", "version: 1\nnmae: broken")?;
    eventually(|| expect_output(guest, "temper status", "classes.yaml, line 2"))?;

    let times = guest.probe(pods[0].main(), "work 4 0 0")?;
    // By weight they get 1,820m, less whatever the plugin and containerd use. With no classes it is 670m.
    let plain = (times[0] + times[2]) / 4.0;
    expect("two plain threads beside four that yield, m", plain, 1550.0..1850.0)?;

    let interruptions = || {
        let script = format!(
            "for tid in $(cat {}/cgroup.threads); do cat /proc/$tid/status; done |
             awk '/^nonvoluntary/ {{ sum += $2 }} END {{ print sum }}'",
            pods[0].main().cgroup
        );
        anyhow::Ok(guest.sh(&script)?.parse::<f64>()?)
    };
    let before = interruptions()?;
    let ping_pong = pods[0].main().background_command("ping-pong 1");
    let count = "awk '{ sum += $4 } END { print sum }' /run/load/progress";
    let round_trips: f64 =
        guest.sh(&format!("{ping_pong} sleep 0.5; kill $!; {count}"))?.parse()?;
    let each = (interruptions()? - before) / round_trips;
    expect("their interruptions for each round trip of two plain threads", each, ..0.7)?;

    // Both CPUs run threads of its own, so only its class can get it one at once.
    guest.sh(&pods[0].main().background_command("spin 8"))?;
    guest.sh(&pods[0].main().background_command("latency 9999 10000 200 --name quick"))?;
    guest.sh(&pods[1].main().background_command("spin 2"))?;
    await_roles(guest, "mixed", "latency", 1)?;
    let usage = guest.usage_of(&[pods[0].main(), pods[1].main()], WINDOW)?;
    expect_near("its CPU time over its peer's", usage[0] / usage[1], 1.0)?;
    guest.sh(&format!("echo 1 >{}/cgroup.kill", pods[1].main().cgroup))?;
    let observed = guest.explain("mixed", 2)?;
    let threads = observed["threads"].as_array().into_iter().flatten();
    let quick = threads
        .filter(|thread| thread["group"] == "quick")
        .map(|thread| &thread["activity"])
        .next();
    let wait =
        |activity: &serde_json::Value| number(&activity["waitP50Seconds"]).map(|wait| wait * 1e6);
    expect("median wait of a spinner, µs", wait(&observed["threads"][0]["activity"])?, 3000.0..)?;
    expect("of the latency thread, µs", wait(quick.unwrap_or_default())?, ..100.0)
}

pub fn metrics_count_throttling_and_names_stay_text(guest: &Guest) -> Result<()> {
    guest.write("/etc/temper/config.yaml", "metricsAddress: 127.0.0.1:9477")?;
    let limited = guest
        .run_pod(&ContainerSpec::new("spin 4", 100).limit(200).in_pod("a\"\x1b[2J", "normal"))?;
    guest.sh(&limited.main().background_command("spin 1 --name $'\\e]0;x\\a\"\\xff\\n'"))?;
    let fetch = |route: &str| guest.sh(&format!("busybox wget -qO- 127.0.0.1:9477/{route}"));
    eventually(|| fetch("readyz"))?;
    ensure!(fetch("observe").is_err() && fetch("status").is_err(), "TCP serves an admin route");

    let explained = guest.sh("temper explain $'a\"\\e[2J'")?;
    ensure!(
        explained.contains("throttled: its limit of 200m") && explained.contains(r"\u{1b}]0;x"),
        "{explained}"
    );
    let metrics = fetch("metrics")?;
    let value = |name: &str| {
        let start = format!(
            r#"temper_container_{name}{{namespace="test",pod="a\"\\u{{1b}}[2J",container="c0"}} "#
        );
        let value = metrics.lines().find_map(|line| line.strip_prefix(&start)?.parse::<f64>().ok());
        value.ok_or_else(|| anyhow::anyhow!("no {start} in {metrics}"))
    };
    expect(
        "periods throttled, %",
        100.0 * value("cpu_throttled_periods_total")? / value("cpu_periods_total")?,
        80.0..=100.0,
    )?;
    expect("waits counted", value("runqueue_wait_seconds_count")?, 10.0..)?;
    let others =
        guest.sh("temper top --once --seconds 0.2; temper status; cat /var/log/temper.log")?;
    ensure!(
        ![explained, metrics, others].concat().contains(['\x1b', '\x07']),
        "an escape got through"
    );

    let stranger = "setpriv --reuid 65534 --regid 65534 --clear-groups temper status 2>&1 || true";
    expect_output(guest, stranger, "Permission denied")?;
    // Even if someone loosens the modes.
    let loosened = guest
        .sh(&format!("chmod 755 /run/temper; chmod 666 /run/temper/admin.sock; {stranger}"))?;
    ensure!(!loosened.contains("scheduler:"), "{loosened}");
    Ok(())
}

pub fn threads_and_cores_stay_near_devices(guest: &Guest) -> Result<()> {
    // QEMU's devices belong to no node, so the guest's kernel is told that its NIC has one.
    let nic =
        guest.sh("echo 1 | tee /sys/bus/pci/devices/*/numa_node >/dev/null; cd -P /sys/class/net/eth0/device/..; basename $PWD")?;
    guest.start_plugin("required")?;
    let with_nic = |mut spec: temper_rig::PodSpec| {
        spec.containers[0].env.push(("PCIDEVICE_EXAMPLE_COM_NIC".into(), nic.clone()));
        spec
    };
    let feeder = guest.run_pod(&with_nic(pod("feeder", "high", "spin 1", 500)))?;
    guest.sh(&format!(
        "for cpus in 0 0-3; do taskset -apc $cpus $(cat {}/cgroup.procs); done",
        feeder.main().cgroup
    ))?;
    let samples = guest.sh(&format!("load where 2 {} 1", feeder.main().cgroup))?;
    let near = samples.lines().filter(|cpu| ["2", "3"].contains(cpu)).count();
    expect(
        "% of samples on the NIC's node",
        100.0 * near as f64 / samples.lines().count() as f64,
        97.0..,
    )?;
    let owner = guest.run_pod(&with_nic(owner("owner", "idle", 1000)))?;
    expect_cpus(guest, &[(&owner, "2")])
}
