//! The roster against the model runtime, by example. simulation.rs does it at random.

use super::{
    model_runtime::{Runtime, Trouble},
    *,
};
use crate::{
    model::{
        container::{Qos, container},
        cpuset::cpus,
        topology::{machine, uniform},
    },
    nri::{Event, Reply, Resize, RuntimeContainer},
};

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
        runtime.send(Event::Create(RuntimeContainer { container, ..RuntimeContainer::default() }));
    }
    assert_eq!(runtime.cpusets()[0], "0-1,6-7");
    assert!(!runtime.roster.needs_sync(runtime.now));
    assert!(runtime.roster.needs_sync(runtime.now + 2 * CREATION_TIMEOUT));
    runtime.synchronize();
    assert_eq!(runtime.cpusets()[0], "0-1,4-7");
}

#[test]
fn a_change_with_no_reply_is_written_at_once_and_told_in_the_next_reply() {
    let mut runtime = web_and_owner();
    runtime.containers.pop();
    assert_eq!(runtime.send(Event::Remove("owner".into())), Reply::default());
    assert!(!runtime.roster.backlog(runtime.now).needs_sync);
    runtime.write_cgroups();
    assert_eq!(runtime.cpusets(), ["0-7"]);
    assert!(runtime.roster.backlog(runtime.now).is_empty());
    runtime.create(container("next", "", 100));
    assert_eq!(runtime.containers[0].cpus, cpus("0-7"));
    assert!(!runtime.roster.needs_sync(runtime.now));
}

#[test]
fn cpusets_that_were_only_ever_written_are_undone_by_the_next_process() {
    let mut runtime = Runtime::new(uniform(4, 2));
    runtime.roster.set_config(Config { mode: Mode::Observe, ..Config::default() });
    runtime.create(container("web", "", 100));
    runtime.create(container("owner", "critical", 1000).guaranteed());
    runtime.roster.set_config(Config::default());
    let saved = runtime.roster.saved();
    runtime.write_cgroups();
    assert_eq!(runtime.cpusets(), ["0-1,4-7", "2-3"]);

    runtime.roster = Roster::new(uniform(4, 2).into(), Config::default(), true, saved);
    runtime.roster.overrule(|overrides| overrides.safe_mode = true);
    runtime.synchronize();
    assert_eq!(runtime.cpusets(), ["0-7", "0-7"]);
}

#[test]
fn a_start_reported_after_the_exit_raises_no_doubt() {
    let mut runtime = web_and_owner();
    let brief = runtime.containers[1].clone();
    runtime.stop(1);
    runtime.send(Event::Starting(brief.clone()));
    runtime.send(Event::Started(brief));
    assert!(!runtime.roster.needs_sync(runtime.now) && runtime.owned().len() == 1);
}

#[test]
fn an_update_that_reached_only_the_spec_is_sent_again() {
    let mut runtime = web_and_owner();
    let listed = runtime.containers.clone();
    runtime
        .send(Event::Started(RuntimeContainer { actual: Some(cpus("0-7")), ..listed[0].clone() }));
    assert_eq!(
        runtime.roster.handle(Event::Synchronize(listed), runtime.now).updates,
        [("web".into(), cpus("0-1,4-7"))]
    );
}

#[test]
fn another_manager_of_cpusets_drops_the_node_to_tiers() {
    let mut runtime = web_and_owner();
    let foreign = RuntimeContainer {
        container: container("foreign", "critical", 2000),
        cpus: cpus("7"),
        ..RuntimeContainer::default()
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
        crate::model::container::Priority { class: Some("temper-critical".into()), value: Some(1) };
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
            runtime
                .send(Event::Create(RuntimeContainer { container, ..RuntimeContainer::default() }))
                .mems,
            mems
        );
    }
}

#[test]
fn the_audit_repairs_a_failed_update_and_a_lost_stop() {
    let mut runtime = web_and_owner();
    runtime.in_disorder = true;
    let settle = |runtime: &mut Runtime, audits| {
        runtime.trouble = Trouble::None;
        (1..audits).for_each(|_| runtime.audit());
        assert!(!runtime.roster.needs_sync(runtime.now), "it could still be on its way");
        runtime.audit();
        assert!(runtime.roster.needs_sync(runtime.now));
        runtime.synchronize();
    };
    runtime.trouble = Trouble::UpdatesReachOnlySpecs;
    runtime.create(container("second", "critical", 1000).guaranteed());
    settle(&mut runtime, crate::state::audit::UPDATE_PATIENCE);
    assert_eq!(runtime.cpusets(), ["0-1,6-7", "2-3", "4-5"]);
    runtime.containers.pop();
    settle(&mut runtime, 2);
    assert_eq!((runtime.cpusets()[0].as_str(), runtime.roster.repairs()), ("0-1,4-7", 2));
}

#[test]
fn a_restart_without_state_keeps_the_grants_that_cpusets_show() {
    let mut runtime = web_and_owner();
    runtime.create(container("second", "critical", 1000).guaranteed());
    runtime.stop(1);
    assert_eq!(runtime.restart_plugin(Saved::default()), Reply::default());
    assert_eq!(runtime.owned()["second"], cpus("4-5"));
}

#[test]
fn an_init_containers_cores_are_reused_but_never_a_running_sidecars() {
    let mut runtime = Runtime::new(uniform(8, 2));
    let part = |name: &str, millicores| Container {
        id: name.into(),
        name: name.into(),
        ..container("pod", "critical", millicores).annotated("placement", "confined")
    };
    runtime.create(part("sidecar", 4000));
    runtime.create(part("init", 8000));
    runtime.stop(1);
    runtime.create(part("app", 10_000));
    assert_eq!(runtime.cpusets(), ["2-5", "6-15"]);
}
