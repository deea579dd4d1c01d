//! The report as files. Text from scenarios, logs and services is escaped for each format.

use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use askama::Template;

use super::{Report, Verdict, chart};
use crate::cli::Outputs;
use crate::gate::Ruling;

type Render = fn(&Report) -> Result<String>;

/// The files that were asked for.
pub struct Files(Vec<(PathBuf, Render)>);

impl Files {
    /// Creates them empty, so that a bad path shows before the run, and no old report outlives it.
    pub fn create(outputs: &Outputs, scenarios: usize) -> Result<Self> {
        ensure!(outputs.svg.is_none() || scenarios == 1, "--svg draws one scenario; use --html for all");
        let formats: [(_, Render); 5] = [
            (&outputs.html, html),
            (&outputs.json, json),
            (&outputs.junit, junit),
            (&outputs.markdown, markdown),
            (&outputs.svg, svg),
        ];
        let files: Vec<_> =
            formats.into_iter().filter_map(|(path, render)| Some((path.clone()?, render))).collect();
        for (path, _) in &files {
            File::create(path).with_context(|| format!("cannot create {}", path.display()))?;
        }
        Ok(Self(files))
    }

    pub fn write(self, report: &Report) -> Result<()> {
        self.0.into_iter().try_for_each(|(path, render)| {
            fs::write(&path, render(report)?).with_context(|| format!("cannot write {}", path.display()))
        })
    }
}

#[derive(Template)]
#[template(path = "report.html")]
struct Html<'a> {
    report: &'a Report,
}

#[derive(Template)]
#[template(path = "junit.xml")]
struct Junit<'a> {
    report: &'a Report,
}

#[derive(Template)]
#[template(path = "report.md")]
struct Markdown<'a> {
    report: &'a Report,
}

pub(super) fn html(report: &Report) -> Result<String> {
    Ok(Html { report }.render()?)
}

pub(super) fn json(report: &Report) -> Result<String> {
    Ok(serde_json::to_string_pretty(report)? + "\n")
}

pub(super) fn junit(report: &Report) -> Result<String> {
    Ok(Junit { report }.render()?)
}

pub(super) fn markdown(report: &Report) -> Result<String> {
    Ok(Markdown { report }.render()?)
}

fn svg(report: &Report) -> Result<String> {
    let scenario = report.scenarios.first().context("there is no scenario to draw")?;
    chart::draw(scenario, &scenario.runs)
}

/// Makes one line of text mean only itself in Markdown, anywhere but at the start of a line.
fn plain(text: &str) -> String {
    let mut escaped = String::new();
    for c in text.chars() {
        if r"\`*_[]<>|&#~$@".contains(c) {
            escaped.push('\\');
        }
        escaped.push(c);
    }
    escaped
}
