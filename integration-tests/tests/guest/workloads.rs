//! Real ONNX Runtime, llama.cpp and PyTorch on small models: `make test-workloads`.

use anyhow::{Result, ensure};
use temper_rig::{ContainerSpec, Guest, Pod, PodSpec, eventually, python};

use crate::support::{
    WINDOW, await_roles, expect, expect_cpus, expect_finding, expect_output, note, number,
};

fn llama(guest: &Guest, options: &str) -> Result<String> {
    let model = guest.tiny_llama()?;
    let endless = "-p a -n -1 -c 512 --ignore-eos --context-shift -no-cnv --no-warmup";
    Ok(format!("/usr/bin/llama-completion -m {model} {endless} {options}"))
}

fn server(command: &str, profile: &str) -> PodSpec {
    ContainerSpec::new(command, 3000)
        .guaranteed()
        .in_pod("server", "critical")
        .annotate("profile", profile)
}

fn run(guest: &Guest, spec: &PodSpec) -> Result<Pod> {
    guest.sh("rm -f /run/load/progress")?;
    let pod = guest.run_pod(spec)?;
    if spec.containers[0].load.contains("python") {
        guest.await_progress(&pod.main().cgroup)?;
    }
    Ok(pod)
}

pub fn inference_threads_own_three_cores(guest: &Guest) -> Result<()> {
    for (profile, command) in
        [("onnx", python("onnx_server.py 3")), ("llama-cpp", llama(guest, "-t 3")?)]
    {
        guest.remove_all_pods()?;
        let server = run(guest, &server(&command, profile))?;
        guest.run_neighbours(8, 75)?;
        guest.start_spinners()?;
        expect_cpus(guest, &[(&server, "2-7")])?;
        await_roles(guest, "server", "exclusive", 3)?;
        let stacked = guest.share_stacked(server.main(), 3, WINDOW)?;
        expect(&format!("{profile}, % of samples with a core shared"), 100.0 * stacked, ..1.0)?;
    }
    Ok(())
}

pub fn a_variable_or_a_finding_sizes_the_pool(guest: &Guest) -> Result<()> {
    for (profile, command, setting) in [
        ("onnx", python("onnx_server.py 0"), "intra_op_num_threads = 3"),
        ("llama-cpp", llama(guest, "")?, "--threads 3"),
    ] {
        guest.remove_all_pods()?;
        run(guest, &server(&command, profile))?;
        await_roles(guest, "server", "exclusive", 3)?;
        let observed = guest.explain("server", WINDOW)?;
        let mut hot = 0;
        for thread in observed["threads"].as_array().into_iter().flatten() {
            hot +=
                usize::from(number(&thread["activity"]["cpuSeconds"])? > 0.2 * f64::from(WINDOW));
        }
        let fix = expect_finding(&observed, "more-threads-than-cpus").unwrap_or_default();
        note(format!("{profile}: {hot} hot threads. {fix}"));
        ensure!(hot == 3 || fix.contains(setting), "{observed}");
    }
    Ok(())
}

pub fn a_small_node_demotes_with_a_reason(guest: &Guest) -> Result<()> {
    for (profile, command) in
        [("onnx", python("onnx_server.py 3")), ("llama-cpp", llama(guest, "-t 3")?)]
    {
        guest.remove_all_pods()?;
        let server = run(guest, &server(&command, profile))?;
        expect_cpus(guest, &[(&server, "0-3")])?;
        await_roles(guest, "server", "latency", 2)?;
        for words in ["grouped on CPUs 0-3", "demoted to 1 core", "cpu: 2 (threads: 1)"] {
            expect_output(guest, "temper explain server --seconds 0.2", words)?;
        }
    }
    Ok(())
}

pub fn forced_stacking_is_found(guest: &Guest) -> Result<()> {
    let spec = ContainerSpec::new(&python("onnx_server.py 2"), 2000).in_pod("stacked", "normal");
    crate::profiles::check_stacking(guest, &run(guest, &spec)?)
}

fn learned(guest: &Guest, command: &str) -> Result<String> {
    guest.remove_all_pods()?;
    run(guest, &ContainerSpec::new(command, 3000).in_pod("unknown", "normal"))?;
    let text = guest.sh("rm -f /tmp/a.yaml; temper profile learn unknown --save /tmp/a.yaml; temper profile check /tmp/a.yaml >&2; cat /tmp/a.yaml")?;
    note(&text);
    Ok(text.lines().filter(|line| !line.contains('#')).map(str::trim).collect::<Vec<_>>().join(" "))
}

pub fn learn_finds_hot_threads_and_workers(guest: &Guest) -> Result<()> {
    ensure!(learned(guest, &python("onnx_server.py 3"))?.contains("hottest: 3 class: exclusive"));
    let trainer = learned(guest, &python("trainer.py"))?;
    // A worker's helper threads join its group when they are busy enough.
    for (name, class) in [("\"python*\"", "latency"), ("\"pt_data_worker\"", "yield")] {
        let group = trainer.split("- name:").find(|group| group.contains(name));
        ensure!(group.is_some_and(|it| it.contains(&format!("class: {class}"))), "{name}");
    }

    guest.write("/etc/temper/config.yaml", "rules: [{set: {profile: pytorch}}]")?;
    await_roles(guest, "unknown", "yield", 2)
}

pub fn refine_keeps_only_what_helps(guest: &Guest) -> Result<()> {
    let server = run(
        guest,
        &ContainerSpec::new(&python("onnx_server.py 1"), 1000).in_pod("server", "normal"),
    )?;
    guest.sh(&server.main().background_command("spin 6 --name compactor"))?;
    for (name, yields) in [("helps", "compactor"), ("hurts", "python*")] {
        let text = format!(
            "{{version: 1, name: {name}, groups: [{{name: slow, names: '{yields}', class: yield}}]}}"
        );
        guest.write(&format!("/tmp/{name}.yaml"), &text)?;
    }
    let refine = |name: &str| {
        let score = "n() { stat -c %s /run/load/progress; }; a=$(n); sleep 3; echo $(($(n) - a))";
        let options = format!("--try {name}.yaml --rounds 7 --warm-up 1 --save {name}.kept");
        let report = guest.sh(&format!(
            "cd /tmp; rm -f *.kept; temper profile refine server {options} -- bash -c '{score}'"
        ))?;
        note(report);
        Ok::<_, anyhow::Error>(guest.sh(&format!("cmp /tmp/{name}.kept /tmp/{name}.yaml")).is_ok())
    };
    ensure!(refine("helps")? && !refine("hurts")?, "it kept the wrong one");
    eventually(|| await_roles(guest, "server", "yield", 0))
}

/// By its request it gets half a CPU, and as `high` its one thread gets a whole one.
pub fn a_trial_finds_what_a_tier_gives(guest: &Guest) -> Result<()> {
    guest.run_pods(&[
        ContainerSpec::new("barrier 1 200", 100).in_pod("trainer", "normal"),
        ContainerSpec::new("spin 8", 300).in_pod("noise", "normal"),
    ])?;
    let page = "#!/bin/sh\necho; echo steps_total $(wc -l </run/load/progress)";
    guest.write("/tmp/www/cgi-bin/metrics", page)?;
    let printed = guest.sh(
        "chmod +x /tmp/www/cgi-bin/metrics; busybox httpd -p 127.0.0.1:8000 -h /tmp/www
         temper trial trainer --tier high --metric steps_total --from http://127.0.0.1:8000/cgi-bin/metrics \\
           --rounds 6 --warm-up 1 --seconds 2",
    )?;
    note(&printed);
    let gain = printed
        .split_whitespace()
        .find_map(|word| word.strip_prefix('+')?.strip_suffix('%')?.parse().ok());
    crate::support::expect("gain, %", gain.unwrap_or(0.0), 85.0..115.0)?;
    ensure!(printed.contains("It does better as high"));
    ensure!(guest.explain("trainer", 1)?["tier"] == "normal", "it kept the tier");
    Ok(())
}
