//! `nri-config/try.sh`, with stand-ins for the tools that it drives. This shows which commands it gives,
//! and not that kind or minikube accept them.

use std::{fs, os::unix::fs::symlink, path::Path, process::Command};

use tempfile::TempDir;

const ARCHIVE: &str =
    concat!("dist/temper-nri-", env!("CARGO_PKG_VERSION"), "-linux-amd64.oci.tar");

/// Runs the script in a copy of the files that it reads. Gives its calls, or its complaint.
fn try_sh(arguments: &[&str], variables: &[(&str, &str)]) -> Result<String, String> {
    let tree = TempDir::new().unwrap();
    let mut copy = Command::new("cp");
    copy.current_dir(env!("CARGO_MANIFEST_DIR")).args(["-r", "nri-config", "packaging"]);
    assert!(copy.arg(tree.path()).status().unwrap().success());
    for folder in ["bin", "dist"] {
        fs::create_dir(tree.path().join(folder)).unwrap();
    }
    let stand_in = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/plugin/stand-in.sh");
    for tool in ["make", "kind", "minikube", "docker", "helm", "kubectl"] {
        symlink(&stand_in, tree.path().join("bin").join(tool)).unwrap();
    }
    for archive in ["dist/temper-nri-0.0.1-linux-amd64.oci.tar", ARCHIVE] {
        fs::write(tree.path().join(archive), "").unwrap();
    }

    let mut script = Command::new(tree.path().join("nri-config/try.sh"));
    script.env_clear().env("PATH", format!("{}/bin:/usr/bin:/bin", tree.path().display()));
    let output = script.args(arguments).envs(variables.iter().copied()).output().unwrap();
    let calls = fs::read_to_string(tree.path().join("calls")).unwrap_or_default();
    if !output.status.success() {
        assert_eq!(calls, "", "it failed after it had begun");
        return Err(String::from_utf8(output.stderr).unwrap());
    }
    let is_bundled = |word: &&str| word.starts_with("nri-config/") || word.starts_with("examples/");
    for file in calls.split_whitespace().filter(is_bundled) {
        assert!(Path::new(env!("CARGO_MANIFEST_DIR")).join(file).exists(), "there is no {file}");
    }
    assert!(calls.ends_with("temper explain first\n"), "{calls}");
    Ok(calls)
}

fn assert_calls(calls: &str, wanted: &[&str]) {
    for call in wanted {
        assert!(calls.contains(call), "no `{call}` in:\n{calls}");
    }
}

#[test]
fn kind_gets_the_config_and_the_image_for_its_runtime() {
    let load = format!("kind load image-archive --name temper {ARCHIVE}\n");
    let calls = try_sh(&["kind"], &[]).unwrap();
    assert_calls(&calls, &["--config nri-config/kind.yaml\n", &load, "--kube-context kind-temper"]);

    assert!(try_sh(&["kind", "cri-o"], &[]).unwrap_err().contains("KIND_NODE_IMAGE"));
    let calls = try_sh(&["kind", "cri-o"], &[("KIND_NODE_IMAGE", "mine")]).unwrap();
    assert_calls(&calls, &["kind-crio.yaml --image mine", "podman load", "kind-crio-values.yaml"]);
}

#[test]
fn minikube_has_nri_turned_on_only_where_it_is_off() {
    for (given, runtime) in [("containerd", "containerd"), ("cri-o", "cri-o"), ("crio", "cri-o")] {
        let calls = try_sh(&["minikube", given], &[]).unwrap();
        let install =
            format!("sudo /var/lib/minikube/temper install --runtime {runtime} --nri-only");
        assert_calls(&calls, &[&format!("on {runtime} as temper"), &install, ARCHIVE]);
    }
    let calls = try_sh(&["minikube"], &[("NRI_IS_ON", "yes")]).unwrap();
    assert!(!calls.contains("--nri-only"), "{calls}");
    assert!(try_sh(&["minikube", "docker"], &[]).unwrap_err().starts_with("usage:"));
}
