//! A profile's YAML: reading it, and writing it with comments.

use super::{
    Class, Fitted, Group, Layout, Profile, Variant, is_thread_variable, parse_thread_count,
};
use crate::{
    config::input::{
        Fault,
        yaml::{self, Node},
    },
    model::{
        container::Placement,
        text::{printable, quoted},
    },
};

pub const SCHEMA: &str = include_str!("../../../profiles/schema.json");
const VERSION: i64 = 1;
const KEYS: &[&str] = &[
    "version",
    "name",
    "description",
    "images",
    "placement",
    "groups",
    "threadVariables",
    "variants",
];
const VARIANT_KEYS: &[&str] = &["when", "placement", "groups", "threadVariables"];
const GROUP_KEYS: &[&str] = &["name", "names", "hottest", "class"];
/// The kernel cuts a thread's name to this.
const NAME_BYTES: usize = 15;

/// Each document's profile, and the line where it starts.
pub fn parse(text: &str) -> Result<Vec<(u64, Profile)>, Fault> {
    yaml::documents(text)?.iter().map(|node| Ok((node.line, read_profile(node)?))).collect()
}

pub fn parse_one(text: &str) -> Result<Profile, Fault> {
    let mut profiles = parse(text)?.into_iter();
    match (profiles.next(), profiles.next()) {
        (Some((_, profile)), None) => Ok(profile),
        (None, _) => Err(Fault::new(None, "it holds no profile; start from `temper profile show`")),
        (_, Some((line, _))) => Err(Fault::new(line, "a second profile; give each its own file")),
    }
}

fn read_profile(node: &Node) -> Result<Profile, Fault> {
    node.entries()?;
    node.read("version", |node| node.check_version(VERSION))?.ok_or_else(|| {
        node.fault(format!("this profile has no version; add \"version: {VERSION}\""))
    })?;
    node.allow_only(KEYS)?;
    let layout = read_layout(node, &Layout::default())?;
    let variants =
        |node: &Node| node.list()?.iter().map(|node| read_variant(node, &layout)).collect();
    Ok(Profile {
        name: read_name(node)?,
        description: node.string_at("description")?.unwrap_or_default(),
        images: node.read("images", Node::strings)?.unwrap_or_default(),
        variants: node.read("variants", variants)?.unwrap_or_default(),
        layout,
    })
}

pub fn parse_name(text: &str) -> Result<String, String> {
    let name = text.trim().to_ascii_lowercase();
    let plain = name.bytes().all(|c| c.is_ascii_alphanumeric() || b"._-".contains(&c));
    if plain && (1..=63).contains(&name.len()) && name != "none" {
        return Ok(name);
    }
    let rule = "use up to 63 letters, digits, dots and dashes, other than \"none\"";
    Err(format!("{} cannot be a name; {rule}", quoted(text)))
}

fn read_name(node: &Node) -> Result<String, Fault> {
    node.read("name", |node| node.parse_with(parse_name))?
        .ok_or_else(|| node.fault("this has no name; add \"name\""))
}

fn read_variant(node: &Node, base: &Layout) -> Result<Variant, Fault> {
    node.allow_only(VARIANT_KEYS)?;
    let unconditional =
        || node.fault("this variant fits every machine; add \"when: {cores: ...}\"");
    let when = node.get("when").ok_or_else(unconditional)?;
    when.allow_only(&["cores", "threadsPerCore"])?;
    match (when.read("cores", Node::range)?, when.read("threadsPerCore", Node::range)?) {
        (None, None) => Err(unconditional()),
        (cores, width) => Ok(Variant {
            cores: cores.unwrap_or(0..=i64::MAX),
            threads_per_core: width.unwrap_or(0..=i64::MAX),
            layout: read_layout(node, base)?,
        }),
    }
}

fn read_layout(node: &Node, base: &Layout) -> Result<Layout, Fault> {
    let placement = |node: &Node| match node.word()? {
        Placement::Open => {
            Err(node.fault("write confined or grouped; only a pod can ask for open"))
        }
        placement => Ok(placement),
    };
    let variables = |node: &Node| {
        let mut names = node.strings()?;
        if let Some(name) = names.iter().find(|name| !is_thread_variable(name)) {
            let fix = "name one in capitals with THREAD in it, or set this in the pod";
            return Err(node.fault(format!("{} is not a thread count; {fix}", quoted(name))));
        }
        // A runtime fails the container if a plugin sets a variable twice.
        names.sort();
        names.dedup();
        Ok(names)
    };
    let (groups, threads) =
        node.read("groups", read_groups)?.unwrap_or_else(|| (base.groups.clone(), base.threads));
    Ok(Layout {
        placement: node.read("placement", placement)?.or(base.placement),
        groups,
        threads,
        thread_variables: node
            .read("threadVariables", variables)?
            .unwrap_or_else(|| base.thread_variables.clone()),
    })
}

fn read_groups(list: &Node) -> Result<(Vec<Group>, Option<u32>), Fault> {
    let (mut groups, mut threads) = (Vec::<Group>::new(), None);
    for node in list.list()? {
        node.allow_only(GROUP_KEYS)?;
        let class = node.read("class", Node::word)?.ok_or_else(|| {
            node.fault("this group has no class; add \"class: exclusive\", latency or yield")
        })?;
        let hottest = node.read("hottest", |node| match node.text()?.trim() {
            auto if auto.eq_ignore_ascii_case("auto") => Ok(None),
            _ => node
                .parse_with(|text| parse_thread_count(text).map_err(|e| e + ", or auto"))
                .map(Some),
        })?;
        let group = Group {
            name: read_name(node)?,
            class,
            names: node.read("names", read_thread_names)?.unwrap_or_default(),
            hottest: hottest.is_some() || class == Class::Exclusive,
        };
        if !group.hottest && group.names.is_empty() {
            return Err(node.fault("this group selects no thread; add \"names\" or \"hottest\""));
        } else if groups.iter().any(|other| other.name == group.name) {
            return Err(node.fault(format!("a second group named {}; rename it", group.name)));
        } else if group.hottest && groups.iter().any(|other| other.hottest) {
            return Err(
                node.fault("a second group that is exclusive or has hottest; merge the two")
            );
        }
        threads = threads.or(hottest.flatten());
        groups.push(group);
    }
    Ok((groups, threads))
}

fn read_thread_names(node: &Node) -> Result<Vec<String>, Fault> {
    let names = node.strings()?;
    match names.iter().find(|glob| glob.replace('*', "").len() > NAME_BYTES) {
        Some(glob) => Err(node.fault(format!(
            "{} can match no thread, as the kernel keeps {NAME_BYTES} bytes of a name; shorten it",
            quoted(glob)
        ))),
        None => Ok(names),
    }
}

/// `notes` go above the groups, one each.
pub fn write(profile: &Fitted, heading: &[String], notes: &[String]) -> String {
    let list = |items: &[String]| serde_json::json!(items).to_string().replace("\",\"", "\", \"");
    let mut lines: Vec<_> = heading.iter().map(|line| format!("# {}", printable(line))).collect();
    lines.extend([format!("version: {VERSION}"), format!("name: \"{}\"", profile.name)]);
    lines.extend(profile.placement.map(|placement| format!("placement: {placement}")));
    lines.push(if profile.groups.is_empty() { "groups: []" } else { "groups:" }.into());
    for (index, group) in profile.groups.iter().enumerate() {
        lines.extend(notes.get(index).map(|note| format!("  # {}", printable(note))));
        lines.push(format!("  - name: \"{}\"", group.name));
        if !group.names.is_empty() {
            lines.push(format!("    names: {}", list(&group.names)));
        }
        if group.hottest {
            lines.push(format!("    hottest: {}", profile.threads));
        }
        lines.push(format!("    class: {}", group.class));
    }
    if !profile.thread_variables.is_empty() {
        lines.push(format!("threadVariables: {}", list(&profile.thread_variables)));
    }
    lines.join("\n") + "\n"
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        config::profile::built_in,
        model::{millicores::Millicores, topology::uniform},
    };

    const VERSION_1: &str = "
version: 1
name: Server
images: '*server*'
groups:
  - {name: io, names: ['io-*'], class: Latency}
  - {name: hot, class: exclusive}
threadVariables: [OMP_NUM_THREADS, OMP_NUM_THREADS]
variants:
  - when: {cores: {max: 2}}
    groups: [{name: hot, hottest: 1, class: latency}]
  - when: {threadsPerCore: 1}
    placement: grouped
";

    #[test]
    fn version_1_opens_whole_and_fits_each_machine() {
        let profile = parse_one(VERSION_1).unwrap();
        let fit = |cores, width, threads| {
            let fitted = profile.fit(&uniform(cores, width), threads, Millicores(2500));
            assert_eq!(fitted.name, "server");
            assert_eq!(fitted.thread_variables, ["OMP_NUM_THREADS"]);
            (fitted.threads, fitted.exclusive_threads(), fitted.asks_for())
        };
        assert_eq!(fit(4, 2, None), (3, 3, Some(Placement::Confined)));
        assert_eq!(fit(4, 1, Some(2)), (2, 2, Some(Placement::Grouped)));
        assert_eq!(fit(2, 1, None), (1, 0, None));
        assert_eq!(fit(2, 1, Some(4)), (4, 0, None));
    }

    #[test]
    fn faults_name_the_line_and_the_fix() {
        let cases = [
            ("groups:\n- {name: a, clas: yield}", 4, "did you mean \"class\""),
            ("groups:\n- {name: a, class: yield}", 4, "selects no thread"),
            ("groups:\n- {name: a, class: yield, hottest: 0}", 4, "1 to 1024, or auto"),
            ("groups:\n- {name: a, class: yield, names: a-very-long-thread}", 4, "15 bytes"),
            ("groups:\n- {name: a, class: exclusive}\n- {name: b, class: exclusive}", 5, "merge"),
            ("threadVariables: [OMP_PROC_BIND]", 3, "not a thread count"),
            ("variants:\n- {when: {}, placement: grouped}", 4, "fits every machine"),
            ("---\nversion: 2", 4, "upgrade"),
            ("---\nname: b", 4, "version: 1"),
        ];
        for (text, line, fix) in cases {
            let fault = parse(&format!("version: 1\nname: a\n{text}")).unwrap_err();
            assert!(fault.line == Some(line) && fault.problem.contains(fix), "{text:?}: {fault:?}");
        }
    }

    #[test]
    fn what_is_written_reads_back() {
        for name in ["onnx", "pytorch"] {
            let mut fitted = built_in(name, 1);
            fitted.groups[0].names.push("\"#: ,\\".into());
            let text = write(&fitted, &["a\nversion: 9".into()], &["b\nc: d".into()]);
            assert_eq!(parse_one(&text).unwrap().fit(&uniform(4, 2), None, Millicores(0)), fitted);
        }
    }

    #[test]
    fn the_schema_has_the_keys_that_are_read() {
        let schema: serde_json::Value = serde_json::from_str(SCHEMA).unwrap();
        for (pointer, keys) in [
            ("/properties", KEYS),
            ("/properties/variants/items/properties", VARIANT_KEYS),
            ("/$defs/groups/items/properties", GROUP_KEYS),
        ] {
            let listed = schema.pointer(pointer).unwrap().as_object().unwrap();
            assert!(listed.len() == keys.len() && keys.iter().all(|key| listed.contains_key(*key)));
        }
    }
}
