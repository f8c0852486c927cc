//! Each finding, and the nearest case that must not raise it.

use super::*;
use crate::{
    model::{
        container::{Container, container},
        cpuset::cpus,
        millicores::Limit,
        thread::Thread,
        topology::uniform,
    },
    policy::placement::placed_alone,
};

#[derive(Default)]
struct Load {
    /// Each thread's shares of the window running and waiting.
    threads: Vec<(f64, f64)>,
    beside_own: Option<f64>,
    stacking: Stacking,
    throttled: f64,
    affinity: &'static str,
    mappings: &'static str,
}

fn threads(count: usize, ran: f64, waited: f64) -> Load {
    Load { threads: vec![(ran, waited); count], ..Load::default() }
}

fn examine(container: Container, load: Load) -> Vec<Finding> {
    let topology = uniform(4, 2);
    let placed = placed_alone(container);
    let thread = |&(ran, waited): &(f64, f64)| {
        let (ran_ns, waited_ns) = ((ran * 1e9) as u64, (waited * 1e9) as u64);
        (
            Thread { name: "serve".into(), ran_ns, waited_ns, ..Thread::default() },
            Activity::default(),
        )
    };
    let container = Activity {
        cpu_seconds: load.threads.iter().map(|(ran, _)| ran).sum(),
        wait_seconds: load.threads.iter().map(|(_, waited)| waited).sum(),
        throttled_seconds: Some(load.throttled),
        beside_own_seconds: load.beside_own,
        ..Activity::default()
    };
    let evidence = Evidence {
        placed: &placed,
        topology: &topology,
        window: &Window {
            seconds: 1.0,
            container,
            threads: Some(load.threads.iter().map(thread).collect()),
        },
        affinity: cpus(load.affinity),
        stacking: load.stacking,
        mappings: &|| load.mappings.into(),
    };
    evidence.findings()
}

fn kinds(container: Container, load: Load) -> Vec<FindingKind> {
    examine(container, load).into_iter().map(|finding| finding.kind).collect()
}

#[test]
fn stacking_is_found_with_or_without_the_scheduler() {
    let pair = || Load { affinity: "0-7", ..threads(2, 1.0, 0.0) };
    let found = examine(container("a", "", 2000), Load { beside_own: Some(1.2), ..pair() });
    assert!(found[0].evidence.contains("60%") && found[0].fix.contains("exclusive"), "{found:?}");
    let stacking = Stacking { core: 0.9, cpu: 0.0 };
    let found = examine(container("a", "", 2000), Load { stacking, affinity: "2-3", ..pair() });
    assert!(found[0].evidence.contains("90%") && found[0].fix.contains("CPUs 2-3"), "{found:?}");
    let apart = Load { beside_own: Some(0.1), stacking, ..pair() };
    assert_eq!(kinds(container("a", "", 2000), apart), [FindingKind::NoContention]);
}

#[test]
fn too_many_threads_name_their_runtimes_setting() {
    let limited = Container { limit: Limit::new(400_000, 0), ..container("a", "", 4000) };
    for (mappings, setting) in [
        ("libggml.so libgomp.so", "--threads 4, or set LLAMA_ARG_THREADS=4"),
        ("libonnxruntime.so libtritonserver.so", "config.pbtxt"),
        ("libtorch_cpu.so", "OMP_NUM_THREADS and the DataLoader's num_workers"),
        ("", "pools to 4"),
    ] {
        let found =
            examine(limited.clone(), Load { mappings, throttled: 0.5, ..threads(8, 0.5, 0.5) });
        assert!(
            found[0].evidence == "8 hot threads have 4 CPUs" && found[0].fix.contains(setting),
            "{found:?}"
        );
        assert_eq!((found.len(), found[1].kind), (2, FindingKind::Throttled));
    }
    let onnx = container("a", "critical", 3000).annotated("profile", "onnx");
    assert_eq!(kinds(onnx.clone(), threads(4, 1.0, 0.0)), [FindingKind::Oversubscribed]);
    assert_eq!(kinds(onnx, threads(3, 1.0, 0.0)), []);
}

#[test]
fn only_calm_containers_are_told_that_nothing_will_help() {
    assert_eq!(
        kinds(container("a", "", 1000), threads(9, 0.01, 0.001)),
        [FindingKind::NoContention]
    );
    assert_eq!(
        kinds(container("a", "high", 2000), threads(7, 1.0, 0.0)),
        [FindingKind::OverRequest]
    );
    assert_eq!(kinds(container("a", "", 2000), threads(7, 0.3, 0.7)), [FindingKind::OverRequest]);
    assert_eq!(kinds(container("a", "", 2000), threads(2, 0.5, 0.3)), []);
    assert_eq!(kinds(container("a", "low", 100), threads(2, 1.0, 0.0)), []);
}

#[test]
fn idle_owners_and_idle_profiles_are_reported() {
    let owner = || container("a", "critical", 8000).annotated("profile", "pytorch");
    let expected = [
        FindingKind::UnmatchedProfile,
        FindingKind::UnusedCores,
        FindingKind::Demoted,
        FindingKind::NoContention,
    ];
    assert_eq!(kinds(owner(), threads(1, 0.1, 0.0)), expected);
    assert!(
        !kinds(owner().annotated("lend-idle", "true"), threads(1, 0.1, 0.0))
            .contains(&FindingKind::UnusedCores)
    );
}
