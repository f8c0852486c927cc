//! Rules about src/ itself, which neither rustc nor clippy can check in a binary crate.

#![cfg(test)]

mod doc_comments;
mod layers;

use std::{fs, path::Path};

use syn::{Attribute, Item, parse_quote};

/// One module of the program, with its test-only items removed.
struct Module {
    /// Such as `["state", "reconciler"]`. It is empty for main.rs.
    path: Vec<String>,
    items: Vec<Item>,
}

fn is_test_only(attributes: &[Attribute]) -> bool {
    let test_only: [Attribute; 3] = [
        parse_quote!(#[cfg(test)]),
        parse_quote!(#[cfg(fuzzing)]),
        parse_quote!(#[cfg(any(test, fuzzing))]),
    ];
    attributes.iter().any(|attribute| test_only.contains(attribute))
}

fn attributes(item: &Item) -> &[Attribute] {
    match item {
        Item::Const(item) => &item.attrs,
        Item::Enum(item) => &item.attrs,
        Item::Fn(item) => &item.attrs,
        Item::Impl(item) => &item.attrs,
        Item::Macro(item) => &item.attrs,
        Item::Mod(item) => &item.attrs,
        Item::Static(item) => &item.attrs,
        Item::Struct(item) => &item.attrs,
        Item::Trait(item) => &item.attrs,
        Item::Type(item) => &item.attrs,
        Item::Use(item) => &item.attrs,
        _ => &[],
    }
}

/// Returns the module with these items, followed by all the modules below it.
fn with_descendants(path: Vec<String>, mut items: Vec<Item>) -> Vec<Module> {
    items.retain(|item| !is_test_only(attributes(item)));
    let mut descendants = Vec::new();
    for item in items.extract_if(.., |item| matches!(item, Item::Mod(_))) {
        let Item::Mod(child) = item else { continue };
        let path = [path.clone(), vec![child.ident.to_string()]].concat();
        let items = child.content.map_or_else(|| read(&path.join("/")), |(_, items)| items);
        descendants.extend(with_descendants(path, items));
    }
    descendants.insert(0, Module { path, items });
    descendants
}

fn read(name: &str) -> Vec<Item> {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let text = fs::read_to_string(src.join(format!("{name}.rs")))
        .or_else(|_| fs::read_to_string(src.join(name).join("mod.rs")));
    syn::parse_file(&text.unwrap()).unwrap().items
}

/// Returns every module of the program.
fn program() -> Vec<Module> {
    with_descendants(Vec::new(), read("main"))
}

/// Makes modules from text, to show that a rule catches a fault that is planted in it.
fn planted(path: &str, text: &str) -> Vec<Module> {
    let path = path.split("::").map(String::from).collect();
    with_descendants(path, syn::parse_file(text).unwrap().items)
}
