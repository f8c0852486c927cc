//! What a guest is made of: the cached images, and a disk with this build's programs.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result};

use crate::output_of;

const RIG: &str = env!("CARGO_MANIFEST_DIR");

/// The folder of one part that guest/build.sh makes.
pub fn cached(part: &[&str]) -> Result<PathBuf> {
    let mut build = Command::new(Path::new(RIG).join("guest/build.sh"));
    Ok(output_of(build.args(part).stderr(Stdio::inherit()))?.into())
}

pub fn source_file(path: &str) -> PathBuf {
    Path::new(RIG).join("..").join(path)
}

/// The file from `make dist` whose name ends so.
pub fn artifact(ending: &str) -> Result<PathBuf> {
    let mut files =
        fs::read_dir(source_file("dist")).into_iter().flatten().flatten().map(|entry| entry.path());
    files
        .find(|file| file.to_string_lossy().ends_with(ending))
        .context("build the artifacts first, with `make dist`")
}

/// Such as `target/debug`. Tests and examples both run from one level below it.
pub fn profile_folder() -> Result<PathBuf> {
    Ok(env::current_exe()?.ancestors().nth(2).context("not run from cargo's target folder")?.into())
}

/// The `temper` that a guest is given.
fn binary() -> Result<PathBuf> {
    Ok(match env::var_os("TEMPER_BINARY") {
        Some(other) => source_file("").join(other),
        None => profile_folder()?.join("temper"),
    })
}

pub fn binary_digest() -> Result<String> {
    Ok(output_of(Command::new("sha256sum").arg(binary()?))?.chars().take(64).collect())
}

/// Makes `payload/`, the same as `payload.ext4`, and an ssh key, `key`, in `folder`.
pub fn make_payload(folder: &Path) -> Result<()> {
    let (rig, payload) = (Path::new(RIG), folder.join("payload"));
    output_of(Command::new("cp").arg("-r").arg(rig.join("guest/payload")).arg(&payload))?;
    fs::copy(rig.join("../nri-config/containerd-2.toml"), payload.join("nri.toml"))?;
    for (program, name) in
        [(binary()?, "temper"), (profile_folder()?.join("examples/load"), "load")]
    {
        fs::copy(&program, payload.join(name))
            .with_context(|| format!("build {} first", program.display()))?;
    }
    for program in ["rival", "waits"] {
        let mut clang = Command::new(env::var("BPF_CLANG").unwrap_or("clang-19".into()));
        clang
            .args(["-target", "bpf", "-O2", "-g", "-c"])
            .arg(rig.join(format!("guest/{program}.bpf.c")));
        output_of(clang.arg("-o").arg(payload.join(format!("{program}.bpf.o"))))?;
    }
    output_of(
        Command::new("ssh-keygen")
            .args(["-q", "-t", "ed25519", "-N", "", "-f"])
            .arg(folder.join("key")),
    )?;
    fs::copy(folder.join("key.pub"), payload.join("key.pub"))?;

    let mut make_disk = Command::new("/sbin/mke2fs");
    output_of(
        make_disk
            .args(["-q", "-t", "ext4", "-O", "^has_journal", "-d"])
            .arg(payload)
            .arg(folder.join("payload.ext4"))
            .arg("1G"),
    )?;
    Ok(())
}
