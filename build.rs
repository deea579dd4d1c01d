//! Copies the manual for rustdoc, where a page's links to other files would lead nowhere.

use std::{env, fs, io, path::PathBuf};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=docs");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    // Only rustdoc needs the pages, and a vendored copy may be without them.
    for file in fs::read_dir("docs").into_iter().flatten() {
        let file = file?;
        if file.path().extension().is_some_and(|extension| extension == "md") {
            fs::write(out.join(file.file_name()), with_rustdoc_links(&fs::read_to_string(file.path())?))?;
        }
    }
    Ok(())
}

/// A link to another page goes to its module. A link to a file of the repository keeps only its text.
fn with_rustdoc_links(mut page: &str) -> String {
    let mut rewritten = String::new();
    while let Some((before, after)) = page.split_once("](")
        && let Some((target, rest)) = after.split_once(')')
    {
        let (start, text) = before.rsplit_once('[').unwrap_or(("", before));
        rewritten += &match target.split_once(".md") {
            _ if !before.contains('[') || target.starts_with(['#']) || target.contains("://") => {
                format!("{before}]({target})")
            }
            Some((name, anchor)) if !name.contains('/') => {
                format!("{start}[{text}](crate::manual::{name}{anchor})")
            }
            _ => format!("{}{text}", start.trim_end_matches('!')),
        };
        page = rest;
    }
    rewritten + page
}
