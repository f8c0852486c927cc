//! The names that one container image goes by.

/// Returns every way to write the reference. A manifest, containerd and CRI-O each fill in or leave
/// out Docker Hub's defaults in a way of their own, so `nginx` is also
/// `docker.io/library/nginx:latest`.
pub fn spellings(reference: &str) -> Vec<String> {
    let digest_at = reference.find('@').unwrap_or(reference.len());
    let (tagged, digest) = reference.split_at(digest_at);
    // A colon before a slash starts a registry's port, and not a tag.
    let tag_at = tagged.rfind(':').filter(|&at| !tagged[at..].contains('/'));
    let (name, tag) = tagged.split_at(tag_at.unwrap_or(tagged.len()));
    let endings = match (tag, digest) {
        _ if name.is_empty() => return vec![reference.into()],
        ("" | ":latest", "") => vec![":latest", ""],
        ("", _) | (_, "") => vec![&reference[name.len()..]],
        _ => vec![&reference[name.len()..], digest],
    };
    let names = names(name);
    names.iter().flat_map(|name| endings.iter().map(move |end| format!("{name}{end}"))).collect()
}

fn names(name: &str) -> Vec<String> {
    let path = match name.split_once('/') {
        Some(("docker.io" | "index.docker.io", path)) => path,
        Some((host, _)) if host.contains(['.', ':']) || host == "localhost" => {
            return vec![name.into()];
        }
        _ => name,
    };
    let short = path.strip_prefix("library/").unwrap_or(path);
    let official = (!short.contains('/')).then(|| format!("library/{short}"));
    let paths = [short.to_owned()].into_iter().chain(official);
    let with_hosts = |path| ["", "docker.io/", "index.docker.io/"].map(|it| format!("{it}{path}"));
    paths.flat_map(with_hosts).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_runtimes_name_for_an_image_has_the_same_spellings() {
        for (typed, resolved) in [
            ("nginx", "docker.io/library/nginx:latest"),
            ("vllm/vllm-openai:v1", "docker.io/vllm/vllm-openai:v1"),
            ("registry.test:5000/onnx", "registry.test:5000/onnx:latest"),
            ("redis@sha256:01", "docker.io/library/redis@sha256:01"),
        ] {
            let all = spellings(typed);
            assert_eq!(all, spellings(resolved));
            assert!(all.contains(&typed.into()) && all.contains(&resolved.into()), "{all:?}");
        }
        assert_eq!(
            spellings("localhost/a:1@sha256:01"),
            ["localhost/a:1@sha256:01", "localhost/a@sha256:01"]
        );
        assert_eq!(spellings(""), [""]);
    }
}
