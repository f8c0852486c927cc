//! Fuzz targets for the parsers that are our own. `make fuzz` runs them under libFuzzer, and the
//! tests run them on their seeds, to which any input that finds a fault is added.

#![allow(clippy::unwrap_used, reason = "a panic is how a fuzz target reports")]

use std::{path::Component, sync::LazyLock};

use crate::{
    config::Config,
    model::{
        container::{Container, Tier},
        cpuset::CpuSet,
        millicores::Millicores,
        text::printable,
        topology::Topology,
    },
    nri,
    policy::placement::ResolvedContainer,
    sys::{cgroup, hwloc::Source},
};

struct Target {
    name: &'static str,
    check: fn(&[u8]),
    seeds: &'static [&'static [u8]],
}

const TARGETS: [Target; 4] = [
    Target {
        name: "frames",
        check: nri::check_any_stream,
        seeds: &[
            b"\x07\0\0\0\x01\0\0\0\x0c\0\0\0\x02\0\0\0\x01\x01\0hi",
            b"\x01\0\0\0\x02\0\0\0\x0a\0\0\0\0\0\0\0\x01\x02\0\0\0\0\x09\0\0\0\x01x",
            b"\x40\0\0\0\x01\0\0\0\x0a\xff\xff\xff\xff\0\0\0\x01\x01\0",
        ],
    },
    Target { name: "cpu-lists", check: cpu_list, seeds: &[b"0-3, 8,10 - 11\n", b"65535", b"3-1"] },
    Target {
        name: "cgroup-paths",
        check: cgroup_path,
        seeds: &[b"/kubepods/pod1/a", b"kubepods-pod1.slice:crio:a", b"-.slice::a.slice", b"/a/.."],
    },
    Target {
        name: "annotations",
        check: annotations,
        seeds: &[
            b"tier.temper.nri.io/container.main=critical\0profile.temper.nri.io=onnx",
            b"threads.temper.nri.io/pod=3\0ignore.temper.nri.io=true\0teir.temper.nri.io=\x1b",
            b"placement.temper.nri.io=confined\0lend-idle.temper.nri.io= TRUE",
        ],
    },
];

fn cpu_list(input: &[u8]) {
    match String::from_utf8_lossy(input).parse::<CpuSet>() {
        Ok(cpus) => assert_eq!(cpus.to_string().parse(), Ok(cpus)),
        Err(error) => assert_eq!(printable(&error.to_string()), error.to_string()),
    }
}

fn cgroup_path(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    cgroup::qos_of(&text);
    if let Some(path) = cgroup::relative_path(&text) {
        let folder = cgroup::folder(&path);
        assert!(folder.parent().is_some_and(|parent| parent.starts_with(cgroup::ROOT)));
        assert!(!folder.components().any(|part| part == Component::ParentDir));
    }
}

/// `KEY=VALUE` pairs between zero bytes, on a pod in a namespace that is not trusted.
fn annotations(input: &[u8]) {
    static NODE: LazyLock<(Config, Topology)> = LazyLock::new(|| {
        let topology = Source::Synthetic("core:4 pu:2".into()).load().unwrap();
        (Config::parse("trustedNamespaces: [other]", &topology).unwrap(), topology)
    });
    let mut container =
        Container { name: "main".into(), request: Millicores(2000), ..Container::default() };
    let text = String::from_utf8_lossy(input);
    let pairs = text.split('\0').filter_map(|pair| pair.split_once('='));
    container.pod.annotations = pairs.map(|(key, value)| (key.into(), value.into())).collect();
    let settings = ResolvedContainer::new(container, &NODE.0, &NODE.1).settings;
    assert!(settings.tier >= Tier::Normal && !settings.ignore, "{settings:?}");
    for complaint in settings.complaints {
        assert!(complaint.len() < 1000 && printable(&complaint) == complaint, "{complaint}");
    }
}

/// # Safety
///
/// `data` points at `size` bytes.
#[cfg(fuzzing)]
#[unsafe(no_mangle)]
unsafe extern "C" fn LLVMFuzzerTestOneInput(data: *const u8, size: usize) -> i32 {
    static CHECK: LazyLock<fn(&[u8])> = LazyLock::new(|| {
        let (name, corpus) = (std::env::var("TARGET").unwrap(), std::env::var("CORPUS").unwrap());
        let target = TARGETS.iter().find(|target| target.name == name).unwrap();
        // libFuzzer tries an empty input before it reads the folder.
        for (number, seed) in target.seeds.iter().enumerate() {
            std::fs::write(format!("{corpus}/seed-{number}"), seed).unwrap();
        }
        target.check
    });
    // SAFETY: the caller's promise.
    CHECK(unsafe { std::slice::from_raw_parts(data, size) });
    0
}

#[test]
fn every_target_holds_on_its_seeds_and_on_each_part_of_them() {
    for Target { name, check, seeds } in TARGETS {
        println!("{name}");
        for seed in seeds {
            (0..=seed.len()).for_each(|end| check(&seed[..end]));
        }
    }
}
