//! Enabling NRI in a runtime's config, and changing nothing else in it. Pure.

use toml_edit::{DocumentMut, Item, Table, TableLike, value};

use crate::config::input::Fault;

const PLUGIN: &str = "io.containerd.nri.v1.nri";
/// Its name in the format that has no `version`.
const OLD_PLUGIN: &str = "nri";
pub const CRIO_DROP_IN: &str = include_str!("../../nri-config/crio.conf");

fn table<'a>(
    parent: &'a mut dyn TableLike,
    key: &str,
    implicit: bool,
) -> Result<&'a mut dyn TableLike, Fault> {
    let mut new = Table::new();
    new.set_implicit(implicit);
    if parent.get(key).is_none() {
        parent.insert(key, Item::Table(new));
    }
    let found = parent.get_mut(key).and_then(Item::as_table_like_mut);
    found.ok_or_else(|| Fault::new(None, format!("{key} is not a table; mend the file first")))
}

fn set_false(table: &mut dyn TableLike, key: &str) {
    match table.get_mut(key).and_then(Item::as_value_mut) {
        Some(old) => {
            let decor = old.decor().clone();
            *old = false.into();
            *old.decor_mut() = decor;
        }
        None => drop(table.insert(key, value(false))),
    }
}

pub fn enable_in_containerd(file: &str) -> Result<String, Fault> {
    let text = file.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let mut config: DocumentMut = text.parse().map_err(|error: toml_edit::TomlError| {
        let line = error
            .span()
            .and_then(|span| text.get(..span.start))
            .map(|before| before.matches('\n').count() as u64 + 1);
        Fault::new(line, format!("{}; mend the TOML first", error.message().trim()))
    })?;
    let edited = if config.is_empty() {
        format!(
            "{text}{}version = 2\n\n[plugins.\"{PLUGIN}\"]\n  disable = false\n",
            if text.is_empty() || text.ends_with('\n') { "" } else { "\n" }
        )
    } else {
        let before = config.to_string();
        edit(&mut config)?;
        if config.to_string() == before {
            return Ok(file.into());
        }
        config.to_string()
    };
    let bom = if file.starts_with('\u{feff}') { "\u{feff}" } else { "" };
    Ok(bom.to_owned() + &if file.contains("\r\n") { edited.replace('\n', "\r\n") } else { edited })
}

fn edit(config: &mut DocumentMut) -> Result<(), Fault> {
    let version = config.get("version").map_or(Some(1), Item::as_integer);
    let version = version
        .ok_or_else(|| Fault::new(None, "its version is not a number; write it without quotes"))?;
    let name = if version == 1 { OLD_PLUGIN } else { PLUGIN };
    if let Some(disabled) = config.get_mut("disabled_plugins").and_then(Item::as_array_mut) {
        disabled.retain(|plugin| ![Some(PLUGIN), Some(OLD_PLUGIN)].contains(&plugin.as_str()));
    }
    let setting = |key: &str| config.get("plugins")?.get(name)?.get(key)?.as_bool();
    // Only containerd 2 reads version 3, and it has NRI on.
    let defaults = [("disable", version < 3), ("disable_connections", false)];
    let wrong: Vec<_> =
        defaults.into_iter().filter(|&(key, default)| setting(key).unwrap_or(default)).collect();
    for (key, _) in wrong {
        set_false(table(table(config.as_table_mut(), "plugins", true)?, name, false)?, key);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_nri_changes_and_only_once() {
        let section = "[plugins.\"io.containerd.nri.v1.nri\"]";
        let cases = [
            ("version = 3\n# fine\n".to_owned(), "version = 3\n# fine\n".to_owned()),
            ("# empty".into(), format!("# empty\nversion = 2\n\n{section}\n  disable = false\n")),
            (
                "version = 2 # mine\n".into(),
                format!("version = 2 # mine\n\n{section}\ndisable = false\n"),
            ),
            (
                "disabled_plugins = [\"cri\", \"nri\"]\n".into(),
                "disabled_plugins = [\"cri\"]\n\n[plugins.nri]\ndisable = false\n".into(),
            ),
            (
                format!(
                    "\u{feff}version = 3\r\n  {section}\r\n    # why\r\n    disable = true  # so\r\n"
                ),
                format!(
                    "\u{feff}version = 3\r\n  {section}\r\n    # why\r\n    disable = false  # so\r\n"
                ),
            ),
        ];
        for (before, after) in cases {
            assert_eq!(enable_in_containerd(&before).unwrap(), after);
            assert_eq!(enable_in_containerd(&after).unwrap(), after);
        }
        assert_eq!(enable_in_containerd("version = 2\n[plugins\n").unwrap_err().line, Some(2));
        assert!(enable_in_containerd("version = '2'").unwrap_err().problem.contains("quotes"));
    }
}
