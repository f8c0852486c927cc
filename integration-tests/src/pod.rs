//! Pods and containers, made the way a kubelet makes them.

use std::{
    collections::HashMap,
    sync::atomic::{AtomicU32, Ordering},
    thread,
};

use anyhow::{Context, Result, anyhow};
use k8s_cri::v1 as cri;

use crate::Guest;

const IMAGE: &str = "localhost/rig:1";
const PERIOD: i64 = 100_000;

/// The parts of a Kubernetes container that tests vary.
#[derive(Clone, Debug, Default, Hash)]
pub struct ContainerSpec {
    /// This holds arguments for the `load` program, or a command with its full path.
    pub load: String,
    /// The CPU request is in millicores, and 0 means none.
    pub request: i64,
    /// The CPU limit is in millicores.
    pub limit: Option<i64>,
    /// Each variable is a name and a value.
    pub env: Vec<(String, String)>,
    /// These device nodes of the guest appear at the same paths in the container.
    pub devices: Vec<String>,
    /// It requests this many of `temper.nri.io/cores`.
    pub cores: usize,
}

/// The parts of a Kubernetes pod that tests vary, and the runtime that it uses.
#[derive(Clone, Debug, Default, Hash)]
pub struct PodSpec {
    /// `temper explain` finds the pod by this name.
    pub name: String,
    /// Set this for a pod that must be found again in a snapshot. Others are numbered from 0.
    pub uid: Option<u32>,
    /// The default is `test`.
    pub namespace: Option<&'static str>,
    /// Keys are short: `tier` stands for `tier.temper.nri.io`, and `tier/pod` keeps its suffix.
    pub annotations: Vec<(String, String)>,
    /// They are named `c0`, `c1` and so on.
    pub containers: Vec<ContainerSpec>,
    /// A pod-level limit. The default is the sum of the containers', if all have one.
    pub limit: Option<i64>,
    /// Uses systemd's slices and scopes in place of plain cgroup folders.
    pub systemd_driver: bool,
    /// Uses runc, whose calls the guest logs, in place of crun, which is several times faster under
    /// emulation.
    pub runc: bool,
    /// Puts the pod on the node that nested-node.sh runs.
    pub nested: bool,
}

/// A container that the runtime has created.
#[derive(Clone, Debug)]
pub struct Container {
    /// The runtime knows the container by this id.
    pub id: String,
    /// Its processes are in this folder, which exists once it has started.
    pub cgroup: String,
}

/// A sandbox that the runtime has created, with its containers.
#[derive(Clone, Debug)]
pub struct Pod {
    /// The runtime knows the sandbox by this id.
    pub id: String,
    /// This folder holds the cgroups of all its containers.
    pub cgroup: String,
    /// They are in the order of their creation.
    pub containers: Vec<Container>,
    config: cri::PodSandboxConfig,
    crun: bool,
}

impl Pod {
    /// Gives the first container, which is the only one in most tests.
    pub fn main(&self) -> &Container {
        &self.containers[0]
    }
}

impl ContainerSpec {
    /// Gives a container with no limit. The request is in millicores.
    pub fn new(load: &str, request: i64) -> Self {
        Self { load: load.into(), request, ..Self::default() }
    }

    /// Adds a CPU limit, in millicores.
    pub fn limit(self, limit: i64) -> Self {
        Self { limit: Some(limit), ..self }
    }

    /// Sets the limit to the request, which makes its pod Guaranteed.
    pub fn guaranteed(self) -> Self {
        Self { limit: Some(self.request), ..self }
    }

    /// Wraps the container in a pod that is annotated with the tier.
    pub fn in_pod(self, name: &str, tier: &str) -> PodSpec {
        PodSpec { name: name.into(), containers: vec![self], ..PodSpec::default() }
            .annotate("tier", tier)
    }
}

fn resources(request: i64, limit: Option<i64>) -> cri::LinuxContainerResources {
    cri::LinuxContainerResources {
        cpu_shares: shares(request),
        cpu_period: PERIOD,
        cpu_quota: limit.map_or(0, |limit| limit * PERIOD / 1000),
        ..Default::default()
    }
}

fn shares(request: i64) -> i64 {
    (request * 1024 / 1000).max(2)
}

/// Converts a request in millicores to `cpu.weight`, as the kubelet does.
pub fn weight(request: i64) -> i64 {
    1 + (shares(request) - 2) * 9999 / 262_142
}

impl PodSpec {
    /// Adds an annotation by its short key, such as `profile`.
    pub fn annotate(mut self, setting: &str, value: &str) -> Self {
        self.annotations.push((setting.into(), value.into()));
        self
    }

    fn request(&self) -> i64 {
        self.containers.iter().map(|container| container.request).sum()
    }

    fn pod_limit(&self) -> Option<i64> {
        self.limit.or(self.containers.iter().map(|container| container.limit).sum())
    }

    /// Gives the cgroup of a pod that has a `uid`.
    pub fn cgroup(&self) -> String {
        let uid = format!("{:04x}", self.uid.unwrap_or_default());
        format!("/sys/fs/cgroup{}", self.cgroup_parent(&uid))
    }

    /// Gives the path that the cgroupfs driver would use.
    fn cgroup_parent(&self, uid: &str) -> String {
        if self.containers.iter().all(|container| container.limit == Some(container.request)) {
            format!("/kubepods/pod{uid}")
        } else if self.request() == 0 && self.pod_limit().is_none() {
            format!("/kubepods/besteffort/pod{uid}")
        } else {
            format!("/kubepods/burstable/pod{uid}")
        }
    }

    fn config(&self, uid: String) -> cri::PodSandboxConfig {
        let mut cgroup_parent = self.cgroup_parent(&uid);
        if self.systemd_driver {
            let parts: Vec<_> = cgroup_parent.split('/').skip(1).collect();
            cgroup_parent = (1..=parts.len())
                .map(|depth| format!("/{}.slice", parts[..depth].join("-")))
                .collect();
        }
        let annotation = |(setting, value): &(String, String)| {
            let (setting, scope) = setting.split_at(setting.find('/').unwrap_or(setting.len()));
            (format!("{setting}.temper.nri.io{scope}"), value.clone())
        };
        cri::PodSandboxConfig {
            metadata: Some(cri::PodSandboxMetadata {
                name: self.name.clone(),
                uid,
                namespace: self.namespace.unwrap_or("test").into(),
                attempt: 0,
            }),
            log_directory: "/var/log/pods".into(),
            annotations: self.annotations.iter().map(annotation).collect::<HashMap<_, _>>(),
            linux: Some(cri::LinuxPodSandboxConfig {
                cgroup_parent,
                security_context: Some(cri::LinuxSandboxSecurityContext {
                    namespace_options: Some(namespaces()),
                    ..Default::default()
                }),
                resources: Some(resources(self.request(), self.pod_limit())),
                ..Default::default()
            }),
            ..Default::default()
        }
    }
}

/// Pods use the node's network, so that the guest needs no CNI plugin.
fn namespaces() -> cri::NamespaceOption {
    cri::NamespaceOption {
        network: cri::NamespaceMode::Node.into(),
        pid: cri::NamespaceMode::Container.into(),
        ..Default::default()
    }
}

fn in_parallel<T: Sync, R: Send>(
    items: &[T],
    job: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let mut results = Vec::new();
    for batch in items.chunks(4) {
        thread::scope(|scope| -> Result<()> {
            for worker in batch.iter().map(|item| scope.spawn(|| job(item))).collect::<Vec<_>>() {
                results.push(worker.join().map_err(|_| anyhow!("a worker panicked"))??);
            }
            Ok(())
        })?;
    }
    Ok(results)
}

impl Guest {
    /// Creates the pod and starts its containers in order.
    pub fn run_pod(&self, spec: &PodSpec) -> Result<Pod> {
        let mut pod = self.create_sandbox(spec)?;
        for container in &spec.containers {
            let container = self.create_container(&mut pod, container)?;
            self.start_container(&container)?;
        }
        Ok(pod)
    }

    /// Starts pods four at a time, so the order in which they get cores is not fixed.
    pub fn run_pods(&self, specs: &[PodSpec]) -> Result<Vec<Pod>> {
        in_parallel(specs, |spec| self.run_pod(spec))
    }

    /// Creates the pod's cgroup as a kubelet would, and its sandbox with no containers.
    pub fn create_sandbox(&self, spec: &PodSpec) -> Result<Pod> {
        static NEXT_UID: AtomicU32 = AtomicU32::new(0);
        let uid = spec.uid.unwrap_or_else(|| NEXT_UID.fetch_add(1, Ordering::Relaxed));
        let config = spec.config(format!("{uid:04x}"));
        let root = if spec.nested { "/sys/fs/cgroup/node" } else { "/sys/fs/cgroup" };
        let cgroup = format!("{root}{}", config.linux.as_ref().context("no cgroup")?.cgroup_parent);
        if !spec.systemd_driver {
            let quota =
                spec.pod_limit().map_or("max".into(), |limit| (limit * PERIOD / 1000).to_string());
            // The Burstable class weighs as much as its pods together.
            self.sh(&format!(
                "mkdir {cgroup}; echo {} >{cgroup}/cpu.weight; echo {quota} >{cgroup}/cpu.max
                 cd {root}/kubepods/burstable; shopt -s nullglob; sum=0
                 for pod in pod*; do read -r weight <$pod/cpu.weight && sum=$((sum + weight)); done 2>/dev/null
                 echo $((sum ? sum : 1)) >cpu.weight",
                weight(spec.request())
            ))?;
        }
        let runtime_handler = [
            if spec.runc { "runc" } else { "crun" },
            if spec.systemd_driver { "-systemd" } else { "" },
        ]
        .concat();
        let request = cri::RunPodSandboxRequest { config: Some(config.clone()), runtime_handler };
        let id = self
            .cri
            .call(async |cri| cri.run_pod_sandbox(request).await)
            .context("RunPodSandbox")?
            .pod_sandbox_id;
        Ok(Pod { id, cgroup, containers: Vec::new(), config, crun: !spec.runc })
    }

    /// Adds a container to the pod, and does not start it.
    pub fn create_container(&self, pod: &mut Pod, spec: &ContainerSpec) -> Result<Container> {
        let mount = |path: &str, readonly| cri::Mount {
            container_path: path.into(),
            host_path: path.into(),
            readonly,
            ..Default::default()
        };
        let config = cri::ContainerConfig {
            metadata: Some(cri::ContainerMetadata {
                name: format!("c{}", pod.containers.len()),
                attempt: 0,
            }),
            image: Some(cri::ImageSpec { image: IMAGE.into(), ..Default::default() }),
            command: (!spec.load.starts_with('/'))
                .then_some("/usr/local/bin/load")
                .into_iter()
                .chain(spec.load.split_whitespace())
                .map(String::from)
                .collect(),
            envs: spec
                .env
                .iter()
                .map(|(key, value)| cri::KeyValue { key: key.clone(), value: value.clone() })
                .collect(),
            devices: spec
                .devices
                .iter()
                .map(|path| cri::Device {
                    container_path: path.clone(),
                    host_path: path.clone(),
                    permissions: "rw".into(),
                })
                .collect(),
            // A kubelet passes this on from the plugin's answer to Allocate.
            annotations: HashMap::from_iter(
                (spec.cores.checked_sub(1))
                    .map(|last| ("temper.nri.io/cores".into(), format!("0-{last}"))),
            ),
            log_path: format!("{}-{}.log", &pod.id[..12], pod.containers.len()),
            mounts: vec![
                mount("/usr", true),
                mount("/etc/alternatives", true),
                mount("/tmp", false),
                mount("/run/load", false),
            ],
            linux: Some(cri::LinuxContainerConfig {
                resources: Some(resources(spec.request, spec.limit)),
                security_context: Some(cri::LinuxContainerSecurityContext {
                    namespace_options: Some(namespaces()),
                    ..Default::default()
                }),
            }),
            ..Default::default()
        };
        let request = cri::CreateContainerRequest {
            pod_sandbox_id: pod.id.clone(),
            config: Some(config),
            sandbox_config: Some(pod.config.clone()),
        };
        let id = self
            .cri
            .call(async |cri| cri.create_container(request).await)
            .context("CreateContainer")?
            .container_id;
        let cgroup = match pod.cgroup.ends_with(".slice") {
            true if pod.crun => format!("{}/cri-containerd-{id}.scope/container", pod.cgroup),
            true => format!("{}/cri-containerd-{id}.scope", pod.cgroup),
            false => format!("{}/{id}", pod.cgroup),
        };
        let container = Container { id, cgroup };
        pod.containers.push(container.clone());
        Ok(container)
    }

    /// Returns once the container's process runs.
    pub fn start_container(&self, container: &Container) -> Result<()> {
        let request = cri::StartContainerRequest { container_id: container.id.clone() };
        self.cri
            .call(async |cri| cri.start_container(request).await)
            .context("StartContainer")
            .map(drop)
    }

    /// Kills the container with no grace period.
    pub fn stop_container(&self, container: &Container) -> Result<()> {
        self.stop_container_within(container, 0)
    }

    /// Sends SIGTERM, and returns once the container has exited or been killed after `seconds`.
    pub fn stop_container_within(&self, container: &Container, seconds: i64) -> Result<()> {
        let request =
            cri::StopContainerRequest { container_id: container.id.clone(), timeout: seconds };
        self.cri
            .call(async |cri| cri.stop_container(request).await)
            .context("StopContainer")
            .map(drop)
    }

    /// Removes the container, and kills it first if it still runs.
    pub fn remove_container(&self, container: &Container) -> Result<()> {
        let request = cri::RemoveContainerRequest { container_id: container.id.clone() };
        self.cri
            .call(async |cri| cri.remove_container(request).await)
            .context("RemoveContainer")
            .map(drop)
    }

    /// Resizes a pod of one container in place.
    pub fn resize(&self, pod: &Pod, request: i64, limit: Option<i64>) -> Result<()> {
        let linux = resources(request, limit);
        let quota = if linux.cpu_quota > 0 { linux.cpu_quota.to_string() } else { "max".into() };
        self.sh(&format!(
            "cd {}; echo {} >cpu.weight; echo {quota} >cpu.max",
            pod.cgroup,
            weight(request)
        ))?;
        let request = cri::UpdateContainerResourcesRequest {
            container_id: pod.main().id.clone(),
            linux: Some(linux),
            ..Default::default()
        };
        self.cri
            .call(async |cri| cri.update_container_resources(request).await)
            .context("UpdateContainerResources")
            .map(drop)
    }

    /// Removes the pod's containers and keeps its sandbox.
    pub fn empty_pod(&self, id: &str) -> Result<()> {
        let filter = cri::ContainerFilter { pod_sandbox_id: id.into(), ..Default::default() };
        let request = cri::ListContainersRequest { filter: Some(filter) };
        let listed = self.cri.call(async |cri| cri.list_containers(request).await)?;
        listed.containers.into_iter().try_for_each(|container| {
            self.remove_container(&Container { id: container.id, cgroup: String::new() })
        })
    }

    /// Removes the containers and then the sandbox, as a kubelet does. Removing a sandbox that
    /// still has containers can deadlock containerd 2, if a plugin connects at that moment.
    pub fn remove_pod(&self, id: &str) -> Result<()> {
        let request = cri::StopPodSandboxRequest { pod_sandbox_id: id.into() };
        self.cri.call(async |cri| cri.stop_pod_sandbox(request).await).context("StopPodSandbox")?;
        self.empty_pod(id)?;
        let request = cri::RemovePodSandboxRequest { pod_sandbox_id: id.into() };
        self.cri
            .call(async |cri| cri.remove_pod_sandbox(request).await)
            .context("RemovePodSandbox")
            .map(drop)
    }

    /// Removes the pod and also its cgroup, whose limit the scheduler would otherwise keep
    /// tracking.
    pub fn discard(&self, pod: &Pod) -> Result<()> {
        self.remove_pod(&pod.id)?;
        self.sh(&format!("find {} -type d -delete || true", pod.cgroup)).map(drop)
    }

    /// Kills every load, and removes every pod with its cgroup.
    pub fn remove_all_pods(&self) -> Result<()> {
        let pods = self.cri.pod_ids()?;
        if !pods.is_empty() {
            // The spinners go first, so that they do not slow the removal. So would a frozen cgroup.
            self.sh(
                "cd /sys/fs/cgroup/kubepods; echo 1 >cgroup.kill; pkill -KILL -x load || true
                     for file in {,*/}pod*/cgroup.freeze; do [ ! -e $file ] || echo 0 >$file; done",
            )?;
            in_parallel(&pods, |id| crate::eventually(|| self.remove_pod(id)))?;
        }
        self.sh("rmdir /sys/fs/cgroup/kubepods/{,*/}pod* 2>/dev/null || true").map(drop)
    }

    /// Restarts containerd, and waits until it answers again. Containers keep running.
    pub fn restart_containerd(&self) -> Result<()> {
        self.sh("systemctl restart containerd")?;
        crate::eventually(|| self.cri.check_ready())
    }
}
