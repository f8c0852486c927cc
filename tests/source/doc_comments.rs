//! Every `pub` type, function, constant and trait has a doc comment that ends in a full stop.
//!
//! rustc's `missing_docs` sees only what a crate exports, which for a program is nothing. Clippy's
//! `missing_docs_in_private_items` asks for a comment on every field and private helper too.

use syn::{Attribute, Expr, ExprLit, Ident, ImplItem, Item, Lit, TraitItem, Visibility};

use crate::{Module, attributes, is_test_only, planted, program};

/// Returns the `pub` items that this item is or holds, with their attributes.
fn public(item: &Item) -> Vec<(Ident, Vec<Attribute>)> {
    let is_pub = |visibility: &Visibility| matches!(visibility, Visibility::Public(_));
    let mut found = Vec::new();
    let (visibility, name) = match item {
        Item::Const(item) => (&item.vis, &item.ident),
        Item::Enum(item) => (&item.vis, &item.ident),
        Item::Fn(item) => (&item.vis, &item.sig.ident),
        Item::Static(item) => (&item.vis, &item.ident),
        Item::Struct(item) => (&item.vis, &item.ident),
        Item::Type(item) => (&item.vis, &item.ident),
        Item::Trait(item) => {
            found.extend(item.items.iter().filter_map(|member| match member {
                TraitItem::Fn(it) => Some((it.sig.ident.clone(), it.attrs.clone())),
                _ => None,
            }));
            (&item.vis, &item.ident)
        }
        Item::Impl(block) => {
            let member = |member: &ImplItem| match member {
                ImplItem::Fn(it) if is_pub(&it.vis) => {
                    Some((it.sig.ident.clone(), it.attrs.clone()))
                }
                ImplItem::Const(it) if is_pub(&it.vis) => {
                    Some((it.ident.clone(), it.attrs.clone()))
                }
                _ => None,
            };
            return block.items.iter().filter_map(member).collect();
        }
        // `words!` is given an ordinary enum.
        Item::Macro(call) => return call.mac.parse_body().iter().flat_map(public).collect(),
        _ => return found,
    };
    found.push((name.clone(), attributes(item).to_vec()));
    if is_pub(visibility) { found } else { Vec::new() }
}

fn doc_comment(attributes: &[Attribute]) -> String {
    let line = |attribute: &Attribute| match &attribute.meta.require_name_value().ok()?.value {
        Expr::Lit(ExprLit { lit: Lit::Str(text), .. }) => Some(text.value()),
        _ => None,
    };
    attributes
        .iter()
        .filter(|attribute| attribute.path().is_ident("doc"))
        .filter_map(line)
        .collect()
}

fn undocumented(modules: &[Module]) -> Vec<String> {
    let in_module = |module: &Module| {
        let mut items: Vec<_> = module.items.iter().flat_map(public).collect();
        items.retain(|(_, it)| !is_test_only(it) && !doc_comment(it).trim_end().ends_with('.'));
        items
            .iter()
            .map(|(name, _)| format!("{}::{name}", module.path.join("::")))
            .collect::<Vec<_>>()
    };
    modules.iter().flat_map(in_module).collect()
}

#[test]
fn every_public_item_has_a_doc_comment() {
    let missing = undocumented(&program());
    assert!(missing.is_empty(), "these need a doc comment in sentences:\n{}", missing.join("\n"));
}

#[test]
fn a_planted_item_without_one_is_caught() {
    let text = r#"
        /// This one is fine.
        pub struct Documented;
        /// a fragment
        pub const FRAGMENT: u8 = 0;
        fn private() {}
        impl Documented { pub fn method() {} #[cfg(test)] pub fn helper() {} }
        words! { pub enum Word { One = "one", } }
        mod inner { pub fn nested() {} }
    "#;
    let expected = ["a::FRAGMENT", "a::method", "a::Word", "a::inner::nested"];
    assert_eq!(undocumented(&planted("a", text)), expected);
}
