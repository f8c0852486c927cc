//! The GPUs and NICs that a container was given.

use super::topology::nvidia_index;

const GPU_VARIABLE: &str = "NVIDIA_VISIBLE_DEVICES";
/// The SR-IOV device plugin's variables, which hold PCI addresses.
const PCI_VARIABLES: &str = "PCIDEVICE_";
/// Only a privileged container has these, and it has every device whether it uses it or not.
const PRIVILEGED_NODES: [&str; 2] = ["/dev/mem", "/dev/loop-control"];

/// The parts of a container's spec that name devices.
#[derive(Default)]
pub struct RuntimeSpec<'a> {
    /// The paths of its device nodes.
    pub nodes: Vec<&'a str>,
    /// Its CDI devices, such as `nvidia.com/gpu=0`.
    pub cdi_names: Vec<&'a str>,
    /// Its environment variables. Of two with one name, the later wins.
    pub env: Vec<(&'a str, &'a str)>,
}

fn is_gpu_node(path: &str) -> bool {
    path.strip_prefix("/dev/nvidia").is_some_and(|number| number.parse::<u32>().is_ok())
}

/// Names a GPU from an index, a MIG slice's `index:slice`, or a UUID. `all` says nothing about
/// locality.
fn gpu_name(word: &str) -> Option<String> {
    let word = word.trim().trim_start_matches("MIG-").split([':', '/']).next()?;
    match word.trim_start_matches("gpu-").parse::<u32>() {
        Ok(index) => Some(nvidia_index(index)),
        Err(_) => word.starts_with("GPU-").then(|| word.to_owned()),
    }
}

impl RuntimeSpec<'_> {
    fn visible_gpus(&self) -> &str {
        let value = self.env.iter().rfind(|(name, _)| *name == GPU_VARIABLE);
        value.map_or("", |(_, value)| value.trim())
    }

    /// Whether the environment names GPUs that the spec lacks, so that NVIDIA's legacy hook adds
    /// them without the runtime knowing.
    pub fn has_hooked_gpu(&self) -> bool {
        !["", "void", "none"].contains(&self.visible_gpus())
            && !self.nodes.iter().any(|path| is_gpu_node(path))
            && !self.cdi_names.iter().any(|name| name.contains("nvidia"))
    }

    /// Lists its devices as the topology names them. Most are no PCI device, and match nothing
    /// there.
    pub fn names(&self) -> Vec<String> {
        let privileged = self.nodes.iter().any(|path| PRIVILEGED_NODES.contains(path));
        let nodes = if privileged { &[][..] } else { &self.nodes };
        let from_cdi = |name: &&str| match name.split_once('=')? {
            (kind, device) if kind.contains("nvidia") && kind.contains("gpu") => gpu_name(device),
            (_, device) => Some(device.to_owned()),
        };
        let mut names: Vec<String> = nodes.iter().map(|&path| path.into()).collect();
        names.extend(self.cdi_names.iter().filter_map(from_cdi));
        // An image can bake in an index that is not what the container got.
        if !names.iter().any(|name| {
            is_gpu_node(name) || name.starts_with("GPU-") || name.starts_with("nvidia:")
        }) {
            names.extend(self.visible_gpus().split(',').filter_map(gpu_name));
        }
        let addresses = self
            .env
            .iter()
            .filter(|(name, _)| name.starts_with(PCI_VARIABLES) && !name.ends_with("_INFO"));
        names
            .extend(addresses.flat_map(|(_, list)| list.split(',')).map(|item| item.trim().into()));
        names
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_are_named_and_only_a_gpu_that_the_spec_lacks_is_hooked() {
        let cases = [
            ("GPU-1f2e, 2:1", "", "", "GPU-1f2e nvidia:2", true),
            ("all", "/dev/fuse", "vendor.example/nic=mlx5_0", "/dev/fuse mlx5_0", true),
            ("0", "/dev/nvidiactl", "", "/dev/nvidiactl nvidia:0", true),
            ("0", "/dev/nvidia5", "", "/dev/nvidia5", false),
            ("1", "/dev/mem /dev/nvidia0 /dev/nvidia1", "", "nvidia:1", false),
            ("0", "", "nvidia.com/gpu=3", "nvidia:3", false),
            ("all", "", "nvidia.com/gpu=all", "", false),
            ("void", "", "k8s.gpu.nvidia.com/device=gpu-2", "nvidia:2", false),
            ("none", "", "", "", false),
            ("", "", "", "", false),
        ];
        for (value, nodes, cdi, names, hooked) in cases {
            let spec = RuntimeSpec {
                nodes: nodes.split_whitespace().collect(),
                cdi_names: cdi.split_whitespace().collect(),
                env: vec![(GPU_VARIABLE, "all"), (GPU_VARIABLE, value)],
            };
            assert_eq!((spec.names().join(" ").as_str(), spec.has_hooked_gpu()), (names, hooked));
        }
    }
}
