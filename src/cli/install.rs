//! `temper install`: NRI in the runtime's config, and the plugin as a systemd unit.

use std::{
    fs::{self, Permissions},
    io::{self, IsTerminal},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail, ensure};
use similar::TextDiff;

use super::{block_on, print, safe_mode};
use crate::{
    config::input::{self, Fault},
    daemon,
    install::runtime_config::{CRIO_DROP_IN, enable_in_containerd},
    model::text::{printable_lines, warn},
    sys::host,
};

const BINARY: &str = "usr/local/bin/temper";
const UNIT: &str = "etc/systemd/system/temper.service";
const UNIT_TEXT: &str = include_str!("../../packaging/temper.service");

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Runtime {
    Containerd,
    #[value(alias = "cri-o")]
    Crio,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// The node's runtime [default: the one that is there]
    #[arg(long, value_enum, ignore_case = true)]
    runtime: Option<Runtime>,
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

enum Step {
    /// What was there is kept beside it.
    Edit {
        file: PathBuf,
        before: Option<String>,
        after: String,
    },
    Binary {
        file: PathBuf,
        bytes: Vec<u8>,
    },
    Remove(PathBuf),
    Systemctl(&'static str),
    Release,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let mut steps =
        if arguments.uninstall { removal(&arguments.root) } else { installation(arguments)? };
    steps.retain(|step| {
        arguments.root == Path::new("/") || !matches!(step, Step::Systemctl(_) | Step::Release)
    });
    if steps.is_empty() {
        return print("Nothing to do.");
    }
    print(&printable_lines(&steps.iter().map(Step::describe).collect::<Vec<_>>().join("\n")))?;
    if arguments.dry_run {
        return Ok(());
    }
    if !arguments.yes {
        ensure!(io::stdin().is_terminal(), "changed nothing; add --yes to go ahead");
        warn("go ahead? [y/N]");
        let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
        ensure!(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()), "changed nothing");
    }
    steps.iter().try_for_each(Step::take)?;
    print("Done.")
}

fn find_runtime(root: &Path) -> Result<Runtime> {
    let has = |path: &str| root.join(path).exists();
    // A socket says more than a folder does: some images have both runtimes.
    let signs =
        [("run/containerd/containerd.sock", "run/crio/crio.sock"), ("etc/containerd", "etc/crio")];
    match signs
        .map(|(containerd, crio)| (has(containerd), has(crio)))
        .into_iter()
        .find(|(a, b)| a != b)
    {
        _ if has("var/lib/rancher/k3s/agent") => {
            bail!("k3s writes containerd's config itself; see nri-config/README.md")
        }
        Some((true, _)) => Ok(Runtime::Containerd),
        Some(_) => Ok(Runtime::Crio),
        None => bail!("cannot tell which runtime this node has; name it with --runtime"),
    }
}

fn edit(file: PathBuf, change: impl FnOnce(&str) -> Result<String, Fault>) -> Result<Option<Step>> {
    let before = match fs::read_to_string(&file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        result => Some(result.map_err(|error| input::unreadable(error).within(file.display()))?),
    };
    let after = change(before.as_deref().unwrap_or_default())
        .map_err(|fault| fault.within(file.display()))?;
    Ok((before.as_ref() != Some(&after)).then_some(Step::Edit { file, before, after }))
}

fn installation(arguments: &Arguments) -> Result<Vec<Step>> {
    let root = &arguments.root;
    let config =
        |default: &str| arguments.runtime_config.clone().unwrap_or_else(|| root.join(default));
    let (change, restart) = match arguments.runtime.map_or_else(|| find_runtime(root), Ok)? {
        Runtime::Containerd => (
            edit(config("etc/containerd/config.toml"), enable_in_containerd)?,
            "restart containerd",
        ),
        Runtime::Crio => {
            let ours = |old: &str| match old.is_empty() || old.contains(CRIO_DROP_IN) {
                true => Ok(if old.is_empty() { CRIO_DROP_IN } else { old }.to_owned()),
                false => {
                    Err(Fault::new(None, "it has other settings; name a new file in crio.conf.d"))
                }
            };
            (edit(config("etc/crio/crio.conf.d/90-temper.conf"), ours)?, "restart crio")
        }
    };
    let mut steps: Vec<_> =
        change.into_iter().flat_map(|step| [step, Step::Systemctl(restart)]).collect();
    if arguments.nri_only {
        return Ok(steps);
    }
    let (file, bytes) = (root.join(BINARY), fs::read("/proc/self/exe")?);
    let before = steps.len();
    if fs::read(&file).ok().as_ref() != Some(&bytes) {
        steps.push(Step::Binary { file, bytes });
    }
    steps.extend(edit(root.join(UNIT), |_| Ok(UNIT_TEXT.into()))?);
    let enabled =
        root.join("etc/systemd/system/multi-user.target.wants/temper.service").is_symlink();
    if steps.len() > before || !enabled {
        steps.extend(["daemon-reload", "enable temper", "restart temper"].map(Step::Systemctl));
    }
    Ok(steps)
}

fn removal(root: &Path) -> Vec<Step> {
    let installed = root.join(UNIT).exists();
    let mut steps = Vec::from_iter(installed.then_some(Step::Systemctl("disable --now temper")));
    steps.extend(Path::new(host::RUN_DIR).exists().then_some(Step::Release));
    steps.extend(
        [UNIT, BINARY]
            .map(|path| root.join(path))
            .into_iter()
            .filter(|file| file.exists())
            .map(Step::Remove),
    );
    steps.extend(installed.then_some(Step::Systemctl("daemon-reload")));
    steps
}

/// Never over an earlier one.
fn backup_of(file: &Path) -> PathBuf {
    let name = |number| {
        file.with_added_extension(format!(
            "before-temper{}",
            if number == 1 { String::new() } else { format!("-{number}") }
        ))
    };
    (1..).map(name).find(|backup| !backup.exists()).unwrap_or_default()
}

/// All or nothing, through any link, and with the owner and mode that the file had.
fn replace(file: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    let file = fs::canonicalize(file).unwrap_or_else(|_| file.to_owned());
    let (draft, old) = (file.with_added_extension("draft"), fs::metadata(&file).ok());
    file.parent().map_or(Ok(()), fs::create_dir_all)?;
    let mut new = fs::File::create(&draft)?;
    new.set_permissions(Permissions::from_mode(old.as_ref().map_or(mode, MetadataExt::mode)))?;
    std::os::unix::fs::fchown(
        &new,
        old.as_ref().map(MetadataExt::uid),
        old.as_ref().map(MetadataExt::gid),
    )?;
    io::Write::write_all(&mut new, bytes).and_then(|()| new.sync_all())?;
    fs::rename(draft, file)
}

impl Step {
    fn describe(&self) -> String {
        match self {
            Self::Edit { file, before, after } => {
                let backup =
                    before.as_ref().map(|_| format!(", keeping {}", backup_of(file).display()));
                let diff = TextDiff::from_lines(before.as_deref().unwrap_or_default(), after)
                    .unified_diff()
                    .to_string();
                format!("write {}{}\n{diff}", file.display(), backup.unwrap_or_default())
            }
            Self::Binary { file, .. } => format!("copy this program to {}", file.display()),
            Self::Remove(file) => format!("remove {}", file.display()),
            Self::Systemctl(words) => format!("run systemctl {words}"),
            Self::Release => {
                "give every container all CPUs back, and put back the pods' weights".into()
            }
        }
    }

    fn take(&self) -> Result<()> {
        let perform = || -> Result<()> {
            match self {
                Self::Edit { file, before, after } => {
                    before.as_ref().map(|_| fs::copy(file, backup_of(file))).transpose()?;
                    Ok(replace(file, after.as_bytes(), 0o644)?)
                }
                Self::Binary { file, bytes } => Ok(replace(file, bytes, 0o755)?),
                Self::Remove(file) => Ok(fs::remove_file(file)?),
                Self::Systemctl(words) => {
                    let status = Command::new("systemctl").args(words.split(' ')).status()?;
                    ensure!(status.success(), "{status}");
                    Ok(())
                }
                Self::Release => {
                    block_on(daemon::run(daemon::Options::only_to_uninstall()))?;
                    safe_mode::set(Path::new(host::RUN_DIR), false)?;
                    Ok(fs::remove_dir_all(host::RUN_DIR)?)
                }
            }
        };
        perform().with_context(|| {
            format!("cannot {}", self.describe().lines().next().unwrap_or_default())
        })
    }
}
