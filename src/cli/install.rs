//! `temper install`: NRI in the runtime's config, and the plugin as a systemd unit.

use std::{
    io::{self, IsTerminal},
    path::PathBuf,
};

use anyhow::{Result, ensure};

use super::{block_on, print, warn};
use crate::{
    daemon,
    install::{self, Root, RuntimeKind},
    model::text::printable_lines,
};

/// The flags of `temper install`.
#[derive(clap::Args)]
pub struct Arguments {
    /// The node's runtime [default: the one that the kubelet uses]
    #[arg(long, value_enum, ignore_case = true)]
    runtime: Option<RuntimeKind>,
    /// containerd's config, or the file to add to CRI-O's
    #[arg(long, value_name = "FILE")]
    runtime_config: Option<PathBuf>,
    /// Only enable NRI, as for the Helm chart
    #[arg(long, conflicts_with = "uninstall")]
    nri_only: bool,
    /// Give every container all CPUs back, and remove the plugin. NRI stays on.
    #[arg(long)]
    uninstall: bool,
    /// Show the changes, and make none
    #[arg(long)]
    dry_run: bool,
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
    /// Install into an image of a node, and start nothing
    #[arg(long, value_name = "DIR", default_value = "/")]
    root: PathBuf,
}

/// Shows the steps, asks unless told not to, and takes them.
pub fn run(arguments: &Arguments) -> Result<()> {
    let root = &Root::new(&arguments.root)?;
    let mut steps = match arguments.uninstall {
        true => install::removal(root)?,
        false => install::enable_nri(root, arguments.runtime, arguments.runtime_config.as_deref())?,
    };
    if !arguments.uninstall && !arguments.nri_only {
        steps.extend(install::service(root)?);
    }
    if steps.is_empty() {
        return print("Nothing to do.");
    }
    print(&printable_lines(&steps.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n")))?;
    if arguments.dry_run {
        return Ok(());
    }
    if !arguments.yes {
        ensure!(io::stdin().is_terminal(), "changed nothing; add --yes to go ahead");
        warn("go ahead? [y/N]");
        let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
        ensure!(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()), "changed nothing");
    }
    steps.iter().try_for_each(|step| step.take(root, release_cpus))?;
    print("Done.")
}

fn release_cpus() -> Result<()> {
    block_on(daemon::run(daemon::Options::only_to_uninstall()))
}
