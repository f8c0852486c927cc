//! End-to-end tests in QEMU guests. Cases that want the same machine share one boot.
//!
//! docs/testing.md lists the variables that choose the kernel and the lengths of measurements.

mod budgets;
mod cheating;
mod fallback;
mod faults;
mod fence;
mod healing;
mod kubernetes;
mod lifecycle;
mod profiles;
mod runtimes;
mod scale;
mod soak;
mod support;
mod workloads;

use std::{
    env,
    sync::{Arc, Mutex},
};

use anyhow::{Result, ensure};
use libtest_mimic::{Arguments, Trial};
use temper_rig::{Guest, Machine, with_retries};

/// Too slow for every change. Each has a target in the Makefile.
const ON_REQUEST: [&str; 5] = ["faults", "scale", "workloads", "runtimes", "kubernetes"];

type Case = (&'static str, fn(&Guest) -> Result<()>);

macro_rules! cases {
    ($($module:ident :: $case:ident),+ $(,)?) => {
        vec![$((concat!(stringify!($module), "::", stringify!($case)), $module::$case as fn(&Guest) -> Result<()>)),+]
    };
}

fn suites(kernel: &str) -> Vec<(Machine, Vec<Case>)> {
    let workloads =
        |cores, threads| Machine { image: "workloads", ..Machine::new(kernel, cores, threads) };
    vec![
        // Shares of CPU time mean something only with no more vCPUs than the host has cores.
        (
            Machine::new(kernel, 2, 1),
            cases![
                budgets::high_keeps_its_cpu_against_background,
                budgets::limits_hold,
                budgets::pod_and_unit_limits_hold,
                budgets::an_owner_leaves_its_sidecar_its_limit,
                budgets::shares_split_the_surplus,
                budgets::nice_orders_threads_inside_a_container,
                budgets::requests_and_floors_hold_against_high,
                budgets::a_pinned_container_gets_its_cpu,
                cheating::no_trick_beats_a_limit_or_a_tier,
                fence::idle_cores_are_lent,
                profiles::classes_order_threads_inside_a_container,
                profiles::metrics_count_throttling_and_names_stay_text,
                soak::nothing_stalls,
                healing::a_changed_cpuset_is_repaired,
                healing::an_ejection_heals,
                healing::another_scheduler_is_left_alone,
                healing::repeated_ejections_end_in_the_fallback,
                lifecycle::the_runtime_can_launch_the_plugin,
                faults::a_real_time_hog_strands_no_thread_that_can_move,
                scale::the_verifier_accepts_the_largest_machines,
                scale::thousands_of_groups_work_and_too_many_fall_back,
            ],
        ),
        (
            Machine::new(kernel, 4, 2),
            cases![
                lifecycle::cores_are_granted_resized_and_returned,
                fence::hot_threads_spread_over_cores,
                fence::a_brief_helper_lets_no_neighbour_beside_a_hot_thread,
                fence::strangers_stay_off_owned_cores,
                fence::a_lent_core_is_cleared_whole,
                profiles::exclusive_threads_keep_a_core_each,
                profiles::stacking_is_found_and_idleness_too,
                lifecycle::restarts_change_no_cpuset,
                lifecycle::an_update_before_the_start_is_not_lost,
                lifecycle::rules_reach_running_pods,
                faults::a_frozen_plugin_is_dropped_and_comes_back,
                faults::a_removed_socket_is_waited_for,
                faults::a_full_disk_stops_nothing,
                faults::flapping_cpus_end_with_the_scheduler_running,
                faults::a_dying_runtime_leaks_no_core,
                faults::kills_during_churn_fail_nothing_and_leak_nothing,
                faults::the_maps_hold_only_live_containers,
            ],
        ),
        (
            Machine { sockets: 2, ..Machine::new(kernel, 2, 1) },
            cases![
                fence::work_and_tiers_cross_domains,
                fence::cpusets_can_flip_between_caches_under_load,
                profiles::threads_and_cores_stay_near_devices,
                healing::hotplug_replans_and_heals
            ],
        ),
        (
            Machine::new("plain", 2, 1),
            cases![
                fallback::required_exits_with_the_reason,
                fallback::cpusets_and_weights_go_on,
                fallback::idle_is_opt_in
            ],
        ),
        (
            workloads(4, 2),
            cases![
                workloads::inference_threads_own_three_cores,
                workloads::a_variable_or_a_finding_sizes_the_pool,
                workloads::forced_stacking_is_found,
                workloads::learn_finds_hot_threads_and_workers,
            ],
        ),
        (workloads(2, 2), cases![workloads::a_small_node_demotes_with_a_reason]),
        (workloads(2, 1), cases![workloads::refine_keeps_only_what_helps]),
        (
            Machine { image: "stable", ..Machine::new(kernel, 2, 2) },
            cases![
                runtimes::the_artifacts_install_and_uninstall,
                runtimes::every_shape_works_on_containerd_1
            ],
        ),
        (
            Machine::new(kernel, 2, 2),
            cases![runtimes::every_shape_works_on_containerd_2, runtimes::a_nested_node_works],
        ),
        (Machine::new(kernel, 4, 2), cases![kubernetes::the_chart_runs_from_install_to_uninstall]),
    ]
}

fn run_case(guest: &Guest, (name, case): Case) -> Result<()> {
    guest.sh(
        "pkill -KILL -x load || true; : >/etc/temper/config.yaml; rm -f /etc/temper/profiles/*; dmesg -C",
    )?;
    guest.remove_all_pods()?;
    let ejections = || {
        guest.sh(
            "dmesg | grep -E 'sched_ext: .*disabled' | grep -v 'unregistered from user' || true",
        )
    };
    case(guest)?;
    let ejections = ejections()?;
    let is_expected = name.starts_with("healing");
    ensure!(is_expected || ejections.is_empty(), "the scheduler was ejected: {ejections}");
    Ok(())
}

fn main() -> std::process::ExitCode {
    // On the main thread, since a guest dies with the thread that booted it.
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    let booted = Arc::new(Mutex::new(None));
    let mut trials = Vec::new();
    for (machine, cases) in suites(&env::var("TEMPER_KERNEL").unwrap_or("newest".into())) {
        for case in cases {
            let (machine, booted) = (machine.clone(), booted.clone());
            let label = format!("{machine}, {}", machine.provenance());
            let on_request = ON_REQUEST.iter().any(|module| case.0.starts_with(module));
            let run = move || {
                let mut booted = booted.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
                let began = std::time::Instant::now();
                let result =
                    with_retries(&mut booted, &machine, case.0, |guest| run_case(guest, case));
                if let Err(error) = &result {
                    print!("\n    {error:#}");
                }
                print!("\n    {:.0?} ... ", began.elapsed());
                result.map_err(|error| format!("{error:#}").into())
            };
            trials.push(Trial::test(case.0, run).with_kind(label).with_ignored_flag(on_request));
        }
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}
