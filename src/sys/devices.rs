//! The names by which a container can be given a GPU or NIC.

use std::{
    fs,
    path::{Path, PathBuf},
};

const NVIDIA_GPUS: &str = "proc/driver/nvidia/gpus";
/// A folder in a PCI device's sysfs entry, and where its entries' nodes are.
const NODE_FOLDERS: [(&str, &str); 3] =
    [("drm", "/dev/dri"), ("infiniband_verbs", "/dev/infiniband"), ("accel", "/dev/accel")];

fn listing(folder: PathBuf) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.map(|entry| entry.file_name().to_string_lossy().into()).collect();
    names.sort();
    names
}

/// Returns the names of a PCI device that only the running kernel knows. A GPU's device node need
/// not have the number of its index.
pub fn live_names(root: &Path, address: &str) -> Vec<String> {
    let device = root.join("sys/bus/pci/devices").join(address);
    let mut names = Vec::new();
    for (folder, nodes) in NODE_FOLDERS {
        names.extend(listing(device.join(folder)).iter().map(|node| format!("{nodes}/{node}")));
    }
    let group = fs::read_link(device.join("iommu_group")).unwrap_or_default();
    names.extend(group.file_name().map(|group| format!("/dev/vfio/{}", group.display())));
    let information = fs::read_to_string(root.join(NVIDIA_GPUS).join(address).join("information"));
    for (key, value) in
        information.unwrap_or_default().lines().filter_map(|line| line.split_once(':'))
    {
        match key {
            "GPU UUID" => names.push(value.trim().into()),
            "Device Minor" => names.push(format!("/dev/nvidia{}", value.trim())),
            _ => {}
        }
    }
    names
}

/// Returns a value that changes when a driver comes up, which can be long after the plugin does.
pub fn drivers_fingerprint() -> Vec<Vec<String>> {
    let root = Path::new("/");
    let gpus = listing(root.join(NVIDIA_GPUS));
    // A GPU shows its UUID only once it has been opened, which making its node follows.
    let nodes = listing(root.join("dev")).into_iter().filter(|name| name.starts_with("nvidia"));
    let classes = NODE_FOLDERS.map(|(class, _)| listing(root.join("sys/class").join(class)));
    classes.into_iter().chain([gpus, nodes.collect(), listing(root.join("dev/vfio"))]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernel_and_the_driver_name_a_device() {
        let (root, address) = (tempfile::tempdir().unwrap(), "0000:3b:00.0");
        let device = root.path().join("sys/bus/pci/devices").join(address);
        let driver = root.path().join(NVIDIA_GPUS).join(address);
        for folder in [&device.join("drm/renderD129"), &driver] {
            fs::create_dir_all(folder).unwrap();
        }
        std::os::unix::fs::symlink("../../kernel/iommu_groups/12", device.join("iommu_group"))
            .unwrap();
        let text = "Model: \t\t A GPU\nGPU UUID: \t GPU-1f\nBus Location: \t 0000:3b:00.0\nDevice Minor: \t 3\n";
        fs::write(driver.join("information"), text).unwrap();
        assert_eq!(
            live_names(root.path(), address),
            ["/dev/dri/renderD129", "/dev/vfio/12", "GPU-1f", "/dev/nvidia3"]
        );
    }
}
