//! Files as people really write and save them give the clean file's plan.

use std::{fs, process::Output};

use tempfile::TempDir;

use crate::{FOUR_BY_TWO, temper};

/// A config, a profile and a manifest, each of which shows in the plan.
const CLEAN: [&str; 3] = [
    "reservedCpus: 0-1,7
rules:
- match: {container: main}
  set: {tier: critical, lendIdle: true}
",
    "version: 1
name: mine
groups:
- {name: hot, hottest: 2, class: exclusive}
",
    "apiVersion: v1
kind: Pod
metadata:
  name: a
  annotations: {profile.temper.nri.io: mine}
spec:
  containers:
  - name: main
    resources:
      requests: {cpu: 1}
",
];
const CONFIG: usize = 0;
const PROFILE: usize = 1;
const MANIFEST: usize = 2;

/// With one of the three files replaced.
fn run(file: usize, content: &[u8]) -> Output {
    let folder = TempDir::new().unwrap();
    fs::create_dir(folder.path().join("profiles")).unwrap();
    for (index, name) in ["config.yaml", "profiles/a.yaml", "pod.yaml"].iter().enumerate() {
        let content = if index == file { content } else { CLEAN[index].as_bytes() };
        fs::write(folder.path().join(name), content).unwrap();
    }
    let arguments = "plan -o json --config config.yaml --profiles profiles pod.yaml --topology";
    temper()
        .args(arguments.split(' '))
        .arg(FOUR_BY_TWO)
        .current_dir(folder.path())
        .output()
        .unwrap()
}

fn plan(file: usize, content: impl AsRef<[u8]>) -> String {
    let output = run(file, content.as_ref());
    let (content, stderr) = (content.as_ref().escape_ascii(), output.stderr.escape_ascii());
    assert!(output.status.success(), "{content}: {stderr}");
    String::from_utf8(output.stdout).unwrap()
}

fn refusal(file: usize, content: &str) -> String {
    let output = run(file, content.as_bytes());
    assert_eq!(output.status.code(), Some(2), "{content}");
    String::from_utf8(output.stderr).unwrap()
}

fn assert_reads_as_clean(file: usize, spellings: &[impl AsRef<[u8]>]) {
    let clean = plan(CONFIG, CLEAN[CONFIG]);
    assert!(clean.contains("\"2-5\"") && clean.contains("lends its cores"), "{clean}");
    for spelling in spellings {
        assert_eq!(plan(file, spelling), clean, "{}", spelling.as_ref().escape_ascii());
    }
}

#[test]
fn every_file_reads_alike_however_it_was_saved() {
    for (file, text) in CLEAN.into_iter().enumerate() {
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let json = serde_saphyr::from_str::<serde_json::Value>(text).unwrap();
        let tabbed_json = serde_json::to_string_pretty(&json).unwrap().replace("  ", "\t");
        let texts = [
            text.trim_end().to_owned(),
            text.replace('\n', "\t# a note\n"),
            text.replace(": ", ":\t"),
            format!("---\n# nothing\n---\n{text}---\n\n---\n"),
            json.to_string(),
            tabbed_json,
            windows.clone(),
        ];
        assert_reads_as_clean(file, &texts);
        let utf16 = [u16::to_le_bytes, u16::to_be_bytes]
            .map(|bytes| windows.encode_utf16().flat_map(bytes).collect::<Vec<_>>());
        assert_reads_as_clean(file, &utf16);
    }
}

#[test]
fn anchors_and_merge_keys_are_expanded() {
    let config = "reservedCpus: 0-1,7
rules:
- {match: {container: main}, set: {<<: &lend {lendIdle: true}, tier: critical}}
- {match: {container: other}, set: *lend}";
    assert_reads_as_clean(CONFIG, &[config]);
    assert_reads_as_clean(PROFILE, &[CLEAN[PROFILE].replace("name: hot", "<<: &x {name: hot}")]);
    let manifest = format!("x-small: &small {{cpu: 1}}\n{}", CLEAN[MANIFEST]);
    let uses = ["*small", "{<<: *small, memory: 1Gi}"];
    assert_reads_as_clean(
        MANIFEST,
        &uses.map(|with| manifest.replace("requests: {cpu: 1}", &format!("requests: {with}"))),
    );
}

#[test]
fn values_may_be_spelled_in_any_usual_way() {
    let config = |from, to| CLEAN[CONFIG].replace(from, to);
    let configs = [
        config("0-1,7", "\"0 - 1, 7\""),
        config("0-1,7", "7, 0, 1"),
        config("true", "\"true\""),
        config("true", "True"),
        config("critical", "Critical"),
    ];
    assert_reads_as_clean(CONFIG, &configs);

    let with = |cpu: &str| CLEAN[MANIFEST].replace("cpu: 1", &format!("cpu: {cpu}"));
    assert_reads_as_clean(MANIFEST, &["\"1\"", "1.0", "1000m", "1e3m", "1e0"].map(with));
    assert_reads_as_clean(MANIFEST, &[CLEAN[MANIFEST].replace("requests", "limits")]);
    assert_eq!(plan(MANIFEST, with("1.5")), plan(MANIFEST, with("1500m")));
    assert_eq!(plan(MANIFEST, with("0.5")), plan(MANIFEST, with("500m")));
}

#[test]
fn what_kubectl_and_helm_print_is_read() {
    let item = CLEAN[MANIFEST].replace('\n', "\n  ");
    let listed = format!(
        "apiVersion: v1\nitems:\n- {item}status:\n    phase: Running\n    startTime: \"2026-01-01T00:00:00Z\"\nkind: List\nmetadata:\n  resourceVersion: \"\"\n"
    );
    let rendered = format!(
        "---\n# Source: a/templates/off.yaml\n\n---\n# Source: a/templates/service.yaml\napiVersion: v1\nkind: Service\nmetadata: {{name: a}}\n---\n# Source: a/templates/pod.yaml\n{}",
        CLEAN[MANIFEST]
    );
    assert_reads_as_clean(MANIFEST, &[listed, rendered]);
}

#[test]
fn a_file_of_comments_is_an_empty_one() {
    for file in [CONFIG, PROFILE] {
        assert_eq!(plan(file, "# nothing yet\n"), plan(file, ""));
    }
}

#[test]
fn what_kubernetes_would_refuse_gets_its_cause_named() {
    for (from, to, cause) in [
        ("\n  name: a", "\n\tname: a", "line 4: tab"),
        ("cpu: 1", "cpu: 1 core", "line 10: requests: cpu: \"1 core\" is not an amount of CPU"),
        ("cpu: 1", "cpu: -1", "line 10: requests: cpu: \"-1\" is not an amount of CPU"),
        ("name: a", "name: {{ .Release.Name }}", "render a template"),
    ] {
        let message = refusal(MANIFEST, &CLEAN[MANIFEST].replace(from, to));
        assert!(message.contains("pod.yaml") && message.contains(cause), "{message}");
    }
}
