//! `temper plan`: the placement that manifests would get, with no cluster.

use std::path::{Path, PathBuf};

use super::{ConfigArg, FormatArg, MachineArg, ProfilesArg, render, show};
use crate::{
    api::{ContainerReport, PlanReport, Pools},
    config::{
        Config,
        input::{self, BadInput},
    },
    manifest,
    model::{container::Container, text::warn},
    policy::placement::{self, PlacementContext, Plan, ResolvedContainer},
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    config: ConfigArg,
    #[command(flatten)]
    profiles: ProfilesArg,
    #[command(flatten)]
    machine: MachineArg,
    #[command(flatten)]
    format: FormatArg,
    /// How many of each pod to put on the node
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1000))]
    replicas: u16,
    /// Manifests, in the order that their pods arrive; - is standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let topology = arguments.machine.topology.unwrap_or_default().load()?;
    let config = Config {
        profiles: arguments.profiles.load()?.into(),
        ..Config::load(Config::locate(arguments.config.config).as_deref(), &topology)?
    };
    let mut containers = Vec::new();
    for file in &arguments.files {
        for pod in read_pods(file)? {
            for mut container in replicate(&pod, arguments.replicas) {
                container.id = containers.len().to_string();
                containers.push(ResolvedContainer::new(container, &config, &topology));
            }
        }
    }
    let setting = PlacementContext {
        topology: &topology,
        config: &config,
        mode: config.mode,
        scheduler_runs: true,
    };
    let plan = place_in_turn(setting, &containers.iter().collect::<Vec<_>>());
    let containers = containers.iter().zip(&plan.assignments).map(|(resolved, assignment)| {
        ContainerReport { id: String::new(), ..ContainerReport::new(resolved, assignment) }
    });
    let report = PlanReport { pools: Pools::of(&plan), containers: containers.collect() };
    show(arguments.format.output, &report, |report| {
        render::plan(&topology, &report.pools, &report.containers)
    })
}

/// One at a time, as a runtime would create them, since earlier owners keep their cores.
fn place_in_turn(setting: PlacementContext, containers: &[&ResolvedContainer]) -> Plan {
    let mut grants = Vec::new();
    for arrived in 1..containers.len() {
        grants = placement::grants(setting, &containers[..arrived], &grants);
    }
    placement::plan(setting, containers, &grants)
}

fn read_pods(file: &Path) -> Result<Vec<Vec<Container>>, BadInput> {
    let (name, text) = match file.to_str() {
        Some("-") => ("standard input".to_owned(), input::read(std::io::stdin())),
        _ => (file.display().to_string(), input::read_file(file)),
    };
    let manifest =
        text.and_then(|text| manifest::parse(&text)).map_err(|fault| fault.within(&name))?;
    if manifest.pods.is_empty() && manifest.skipped.is_empty() {
        warn(&format!("{name}: skipped, as it is empty"));
    }
    for skipped in manifest.skipped {
        warn(&format!("{name}: skipped {skipped}"));
    }
    Ok(manifest.pods)
}

fn replicate(pod: &[Container], replicas: u16) -> impl Iterator<Item = Container> {
    (0..replicas).flat_map(move |replica| {
        pod.iter().cloned().map(move |mut container| {
            if replicas > 1 {
                container.pod.name += &format!("-{replica}");
            }
            container
        })
    })
}
