//! The roster against a model runtime: by example, and over seeded random machines and histories.

use std::collections::BTreeMap;

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;
use crate::{
    cpuset::{CpuSet, cpus},
    millicores::Millicores,
    observe::{ContainerReport, PlanReport},
    topology::{Source, machine, uniform},
    workload::{Qos, Tier, container},
};

/// Applies replies as a runtime does, and refuses those that a runtime would.
struct Runtime {
    roster: Roster,
    containers: Vec<Sighting>,
    now: Instant,
}

impl Runtime {
    fn new(topology: Topology) -> Self {
        let roster = Roster::new(topology.into(), Config::default(), true, Saved::default());
        let mut runtime = Self { roster, containers: Vec::new(), now: Instant::now() };
        runtime.synchronize();
        runtime
    }

    fn send(&mut self, event: Event) -> Reply {
        let reply = self.roster.handle(event, self.now);
        let mut listed = HashSet::new();
        for (id, cpus) in &reply.updates {
            let target = self
                .containers
                .iter_mut()
                .find(|sighting| sighting.container.id == *id)
                .expect("an update for no container");
            assert!(listed.insert(id), "{id} is listed twice");
            assert!(!cpus.is_empty() && *cpus != target.cpus, "an update of {id} changes nothing");
            assert!(!target.container.has_hooked_gpu, "{id} would lose its GPU");
            target.cpus = cpus.clone();
        }
        reply
    }

    fn create(&mut self, container: Container) {
        let mut sighting = Sighting { container, ..Sighting::default() };
        sighting.cpus = self.send(Event::Create(sighting.clone())).cpus.unwrap_or_default();
        self.containers.push(sighting.clone());
        self.send(Event::Created(sighting.clone()));
        self.send(Event::Started(sighting));
    }

    fn stop(&mut self, index: usize) {
        let id = self.containers.remove(index).container.id;
        self.send(Event::Stop(id));
    }

    fn resize(&mut self, index: usize, request: Millicores) {
        self.send(Event::Update(
            self.containers[index].clone(),
            Resize { request: Some(request), ..Resize::default() },
        ));
        self.containers[index].container.request = request;
        self.send(Event::Updated(self.containers[index].clone()));
    }

    fn synchronize(&mut self) -> Reply {
        self.send(Event::Synchronize(self.containers.clone()))
    }

    fn restart_plugin(&mut self, saved: Saved) -> Reply {
        self.roster = Roster::new(self.roster.topology.clone(), Config::default(), true, saved);
        self.synchronize()
    }

    fn cpusets(&self) -> Vec<String> {
        self.containers.iter().map(|sighting| sighting.cpus.to_string()).collect()
    }

    fn owned(&self) -> BTreeMap<String, CpuSet> {
        self.roster
            .report()
            .containers
            .into_iter()
            .map(|report| (report.pod, report.owned_cpus))
            .collect()
    }
}

impl Roster {
    fn report(&self) -> PlanReport {
        let reports =
            self.pairs().map(|(member, given)| ContainerReport::new(&member.tenant, given));
        PlanReport { pools: self.pools(), containers: reports.collect() }
    }
}

fn web_and_owner() -> Runtime {
    let mut runtime = Runtime::new(uniform(4, 2));
    runtime.create(container("web", "", 100));
    runtime.create(container("owner", "critical", 1000).guaranteed());
    assert_eq!(runtime.cpusets(), ["0-1,4-7", "2-3"]);
    runtime
}

#[test]
fn a_late_remove_leaves_the_replacement_alone() {
    let mut runtime = web_and_owner();
    let replacement = Container { id: "owner-2".into(), ..runtime.containers[1].container.clone() };
    runtime.stop(1);
    runtime.create(replacement);
    runtime.send(Event::Remove("owner".into()));
    assert_eq!(runtime.owned()["owner"], cpus("2-3"));
}

#[test]
fn a_creation_that_never_comes_about_gives_its_cores_back() {
    let mut runtime = web_and_owner();
    for attempt in ["first", "retry"] {
        let container = Container { id: attempt.into(), ..container("phantom", "critical", 2000) };
        runtime.send(Event::Create(Sighting { container, ..Sighting::default() }));
    }
    assert_eq!(runtime.cpusets()[0], "0-1,6-7");
    assert!(!runtime.roster.needs_sync(runtime.now));
    assert!(runtime.roster.needs_sync(runtime.now + 2 * CREATION_TIMEOUT));
    runtime.synchronize();
    assert_eq!(runtime.cpusets()[0], "0-1,4-7");
}

#[test]
fn a_remove_without_a_stop_asks_for_a_synchronize() {
    let mut runtime = web_and_owner();
    runtime.containers.pop();
    assert_eq!(runtime.send(Event::Remove("owner".into())), Reply::default());
    assert!(runtime.roster.needs_sync(runtime.now));
}

#[test]
fn an_update_that_reached_only_the_spec_is_sent_again() {
    let mut runtime = web_and_owner();
    let listed = runtime.containers.clone();
    runtime.send(Event::Started(Sighting { cpus: cpus("0-7"), ..listed[0].clone() }));
    assert_eq!(
        runtime.roster.handle(Event::Synchronize(listed), runtime.now).updates,
        [("web".into(), cpus("0-1,4-7"))]
    );
}

#[test]
fn another_manager_of_cpusets_drops_the_node_to_tiers() {
    let mut runtime = web_and_owner();
    let foreign = Sighting {
        container: container("foreign", "critical", 2000),
        cpus: cpus("7"),
        ..Sighting::default()
    };
    assert_eq!(runtime.send(Event::Create(foreign.clone())).cpus, None);
    runtime.containers.push(foreign);
    assert_eq!(runtime.restart_plugin(runtime.roster.saved()), Reply::default());
    assert_eq!(runtime.cpusets(), ["0-7", "0-7", "7"]);
    assert!(runtime.roster.regime().reason.contains("ml/foreign/main"));
    runtime.stop(2);
    assert_eq!(runtime.cpusets(), ["0-1,4-7", "2-3"]);

    let resize = Resize { cpus: Some(cpus("5")), ..Resize::default() };
    let reply = runtime.send(Event::Update(runtime.containers[1].clone(), resize));
    assert_eq!(reply.updates, [("web".into(), cpus("0-7"))]);
}

#[test]
fn observe_touches_nothing_and_safe_mode_undoes_even_adopted_cpusets() {
    let mut runtime = web_and_owner();
    runtime.restart_plugin(Saved::default());
    runtime.roster.set_config(Config { mode: Mode::Observe, ..Config::default() });
    runtime.create(container("late", "critical", 2000).annotated("profile", "onnx"));
    runtime.synchronize();
    assert_eq!(runtime.cpusets(), ["0-1,4-7", "2-3", ""]);
    runtime.roster.overrule(|overrides| overrides.safe_mode = true);
    runtime.synchronize();
    assert_eq!(runtime.cpusets(), ["0-7", "0-7", ""]);
}

#[test]
fn a_late_priority_is_applied_and_outlives_the_api() {
    let mut runtime = Runtime::new(uniform(4, 2));
    runtime.create(container("a", "", 1000).guaranteed());
    let priority =
        crate::workload::Priority { class: Some("temper-critical".into()), value: Some(1) };
    runtime.roster.set_priorities([("a".into(), priority)].into());
    runtime.synchronize();
    assert_eq!(runtime.cpusets(), ["2-3"]);
    runtime.roster.set_priorities(Priorities::new());
    assert_eq!(runtime.restart_plugin(runtime.roster.saved()), Reply::default());
}

#[test]
fn leaving_full_mode_gives_every_cpu_back_once() {
    let mut runtime = web_and_owner();
    runtime.roster.set_config(Config { mode: Mode::Tiers, ..Config::default() });
    runtime.synchronize();
    assert_eq!(runtime.cpusets(), ["0-7", "0-7"]);
    runtime.containers[0].cpus = cpus("5");
    assert_eq!(runtime.synchronize(), Reply::default());
}

#[test]
fn memory_is_bound_only_on_request_and_only_when_confined() {
    for (bind_memory, qos, mems) in [
        (false, Qos::Guaranteed, None),
        (true, Qos::Burstable, None),
        (true, Qos::Guaranteed, Some(cpus("1"))),
    ] {
        let mut runtime = Runtime::new(machine([(cpus("0"), 0, 0, 0), (cpus("1"), 1, 1, 0)]));
        runtime.roster.set_config(Config { bind_memory, ..Config::default() });
        let mut container = container("a", "critical", 1000);
        container.pod.qos = qos;
        assert_eq!(
            runtime.send(Event::Create(Sighting { container, ..Sighting::default() })).mems,
            mems
        );
    }
}

#[derive(Clone, Debug)]
enum Step {
    Create { tier: Tier, size: Size, guaranteed: bool, quirk: usize },
    Stop(prop::sample::Index),
    Resize(prop::sample::Index, Size),
    Reconnect,
    Restart,
    RestartWithoutState,
}

/// A request, as a part of the machine and a remainder.
#[derive(Clone, Copy, Debug)]
struct Size(u32, u32);

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let size = || {
        (0..40_u32, prop::sample::select(vec![0, 0, 500, 1000]))
            .prop_map(|(percent, extra)| Size(percent, extra))
    };
    let tier = prop::sample::select(vec![
        Tier::Critical,
        Tier::Critical,
        Tier::Critical,
        Tier::High,
        Tier::Normal,
        Tier::Background,
    ]);
    let step = prop_oneof![
        8 => (tier, size(), any::<bool>(), 0..12_usize).prop_map(|(tier, size, guaranteed, quirk)| Step::Create { tier, size, guaranteed, quirk }),
        4 => any::<prop::sample::Index>().prop_map(Step::Stop),
        3 => (any::<prop::sample::Index>(), size()).prop_map(|(index, size)| Step::Resize(index, size)),
        1 => Just(Step::Reconnect),
        1 => Just(Step::Restart),
        1 => Just(Step::RestartWithoutState),
    ];
    prop::collection::vec(step, 1..30)
}

/// Cores of equal or mixed widths, with holes in the numbering.
fn topologies() -> impl Strategy<Value = Topology> {
    let cores = prop::collection::vec((1..=4_usize, 0..2_usize), 1..24);
    (cores, prop::option::of(1..=4_usize), 1..6_usize, 1..3_usize).prop_map(
        |(cores, equal_width, per_cache, per_node)| {
            machine(cores.into_iter().enumerate().map(|(core, (width, kind))| {
                let cpus =
                    (0..equal_width.unwrap_or(width)).map(|thread| core + thread * 30).collect();
                (
                    cpus,
                    core / per_cache / per_node,
                    core / per_cache,
                    if equal_width.is_some() { 0 } else { kind },
                )
            }))
        },
    )
}

fn play(topology: &Topology, steps: &[Step]) {
    let mut runtime = Runtime::new(topology.clone());
    let request = |Size(percent, extra)| {
        Millicores(topology.cpus().len() as u32 * percent / 100 * 1000 + extra)
    };
    for (number, step) in steps.iter().enumerate() {
        let mut before = runtime.owned();
        let count = runtime.containers.len();
        match *step {
            Step::Create { tier, size, guaranteed, quirk } => {
                let mut new = container(&number.to_string(), &tier.to_string(), request(size).0);
                new.pod.qos = if guaranteed { Qos::Guaranteed } else { Qos::Burstable };
                new.has_hooked_gpu = quirk == 0;
                let annotation =
                    [("ignore", "true"), ("placement", "confined"), ("lend-idle", "true")]
                        .get(quirk.wrapping_sub(1))
                        .copied();
                runtime.create(
                    annotation
                        .into_iter()
                        .fold(new, |new, (setting, value)| new.annotated(setting, value)),
                );
            }
            Step::Stop(index) if count > 0 => runtime.stop(index.index(count)),
            Step::Resize(index, size) if count > 0 => {
                before.remove(&runtime.containers[index.index(count)].container.id);
                runtime.resize(index.index(count), request(size));
            }
            Step::Restart => {
                assert_eq!(runtime.restart_plugin(runtime.roster.saved()), Reply::default())
            }
            Step::RestartWithoutState => {
                runtime.restart_plugin(Saved::default());
                // Only a confined container's cpuset is sure to show its grant.
                before.retain(|id, owned| {
                    runtime
                        .containers
                        .iter()
                        .any(|sighting| sighting.container.id == *id && sighting.cpus == *owned)
                });
            }
            _ => assert_eq!(runtime.synchronize(), Reply::default()),
        }
        assert!(!runtime.roster.needs_sync(runtime.now));
        check_rules(topology, &runtime, &before);
    }
}

fn check_rules(topology: &Topology, runtime: &Runtime, owned_before: &BTreeMap<String, CpuSet>) {
    let report = runtime.roster.report();
    let all: Vec<(&Sighting, &ContainerReport)> = runtime
        .containers
        .iter()
        .map(|sighting| {
            (
                sighting,
                report
                    .containers
                    .iter()
                    .find(|report| report.pod == sighting.container.id)
                    .unwrap(),
            )
        })
        .collect();
    let cores_in = |cpus: &CpuSet| {
        topology.cores().iter().filter(|core| core.cpus.overlaps(cpus)).collect::<Vec<_>>()
    };
    let capacity = |cpus: &CpuSet| Millicores::of_cpus(cpus.len());
    let owned = CpuSet::union(all.iter().map(|(_, report)| &report.owned_cpus));
    assert_eq!(
        all.iter().map(|(_, report)| report.owned_cpus.len()).sum::<usize>(),
        owned.len(),
        "a core is owned twice"
    );
    assert_eq!(report.pools.shared_cpus, topology.cpus() - &owned);
    assert!(
        topology.cores()[0].cpus.is_subset(&report.pools.shared_cpus),
        "the reserved core is owned"
    );

    let promised = all.iter().filter(|(_, report)| !report.tier.scavenges());
    let uncovered: Millicores = promised
        .map(|(sighting, report)| sighting.container.request.less(capacity(&report.owned_cpus)))
        .sum();
    let free = cores_in(&(&report.pools.shared_cpus - &report.pools.reserved_cpus));
    let lenders = all.iter().filter(|(sighting, _)| {
        sighting.container.pod.annotations.contains_key("lend-idle.temper.nri.io")
    });
    let lent = CpuSet::union(lenders.map(|(_, report)| &report.owned_cpus));
    let equal_cores =
        topology.cores().iter().all(|core| core.cpus.len() == topology.cores()[0].cpus.len());

    for (Sighting { container, cpus, .. }, ContainerReport { tier, placement, owned_cpus, .. }) in
        all
    {
        let ignored = container.pod.annotations.contains_key("ignore.temper.nri.io");
        let (cores, held, request) =
            (cores_in(owned_cpus), capacity(owned_cpus), container.request);
        assert_eq!(
            CpuSet::union(cores.iter().map(|core| &core.cpus)),
            *owned_cpus,
            "part of a core is owned"
        );
        assert!(
            cores.iter().all(|core| held.less(capacity(&core.cpus)) < request),
            "a core too many"
        );
        assert!(
            held <= request || capacity(&report.pools.shared_cpus) >= uncovered,
            "a soft core should have yielded"
        );

        if *tier != Tier::Critical || request < Millicores::ONE_CPU || ignored {
            assert!(owned_cpus.is_empty());
        } else if held < request {
            assert!(
                free.iter().all(|core| capacity(&core.cpus) > request.less(held)),
                "a firm core was left free"
            );
            if let Some(core) = free.first().filter(|_| equal_cores) {
                let room = capacity(&(&report.pools.shared_cpus - &core.cpus))
                    >= uncovered.less(request.less(held));
                assert!(!room, "a soft core should have returned");
            }
        }
        if let Some(before) = owned_before.get(&container.id).filter(|_| equal_cores) {
            let lost = cores_in(&(before - owned_cpus)).len();
            assert!(
                lost <= usize::from(capacity(before) > request),
                "{} lost a firm core",
                container.id
            );
        }

        let expected = match placement {
            _ if container.has_hooked_gpu || ignored => topology.cpus().clone(),
            Placement::Confined => owned_cpus.clone(),
            _ if tier.scavenges() => &report.pools.shared_cpus | &lent,
            _ => &report.pools.shared_cpus | owned_cpus,
        };
        assert!(!expected.is_empty());
        assert_eq!(
            if cpus.is_empty() { topology.cpus() } else { cpus },
            &expected,
            "the cpuset of {}",
            container.id
        );
    }
}

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::with_cases(cases)
    }
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn the_rules_hold_on_random_machines(topology in topologies(), steps in steps()) {
        play(&topology, &steps);
    }
}

#[test]
fn the_rules_hold_on_exported_machines() {
    let mut sources = vec![Source::Synthetic("package:2 numa:2 l3:2 core:3 pu:2".into())];
    let exports =
        std::env::var_os("TEMPER_TOPOLOGIES").and_then(|folder| std::fs::read_dir(folder).ok());
    let files = exports.into_iter().flatten().map(|entry| entry.unwrap().path());
    sources.extend(
        files
            .filter(|path| path.extension().is_some_and(|ending| ending == "xml"))
            .map(Source::Xml),
    );
    if sources.len() == 1 {
        let notice =
            b"SKIPPED real machines: set TEMPER_TOPOLOGIES to a folder of hwloc XML files\n";
        std::io::Write::write_all(&mut std::io::stderr(), notice).unwrap();
    }
    for source in sources {
        let topology = source.load().unwrap();
        proptest!(seeded(12), |(steps in steps())| play(&topology, &steps));
    }
}
