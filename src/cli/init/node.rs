//! A project with a package.json: the script that can serve it as it stands.

use std::path::Path;

use serde_json::Value;

use super::server::{Server, word};
use super::source;
use crate::cli::Result;

/// Servers that only serve a build, by the words that start them, with a file of that build.
const BUILDS: &[([&str; 2], &str)] = &[
    (["next", "start"], ".next/BUILD_ID"),
    (["nuxt", "preview"], ".output"),
    (["astro", "preview"], "dist"),
    (["vite", "preview"], "dist"),
];

/// Where a build puts what a script then names.
const OUTPUT_FOLDERS: [&str; 4] = ["build", "dist", "out", ".output"];

pub fn detect(dir: &Path) -> Result<Option<Server>> {
    let Some(package) = source::package_json(dir)? else {
        return Ok(None);
    };
    let manager = manager(&package, dir);
    let script = |name: &str| package["scripts"][name].as_str();
    let development = ["dev", "serve"].into_iter().find(|n| script(n).is_some());
    let (start, build) = (format!("{manager} start"), format!("{manager} run build"));
    let can_build = script("build").is_some() && script("prestart").is_none();
    let (mut prepare, mut notes) = (Vec::new(), Vec::new());

    let has_any = |list: &Value| list.as_object().is_some_and(|list| !list.is_empty());
    let is_installed = |folder: &Path| {
        let mut signs = ["node_modules", ".pnp.cjs"].into_iter();
        signs.any(|sign| folder.join(sign).exists())
    };
    if (has_any(&package["dependencies"]) || has_any(&package["devDependencies"]))
        && !is_installed(dir)
    {
        prepare.push(format!("{manager} install"));
    }
    let missing = script("start").filter(|_| can_build);
    let command = match (
        missing.and_then(|line| missing_build(line, dir)),
        development,
    ) {
        (Some(file), Some(name)) => {
            notes.push(format!(
                "The development server, as there is no {file} yet."
            ));
            notes.push(format!(
                "For production, run `{build}` and use \"{start}\"."
            ));
            format!("{manager} run {name}")
        }
        (Some(_), None) => {
            prepare.push(build);
            start
        }
        (None, _) if script("start").is_some() => start,
        (None, Some(name)) => format!("{manager} run {name}"),
        (None, None) => {
            let entries = package["main"].as_str().into_iter();
            let mut entries = entries.chain(["server.js", "app.js", "index.js"]);
            match entries.find(|file| dir.join(file).is_file()) {
                Some(file) => format!("node {}", word(file)),
                None => return Ok(None),
            }
        }
    };
    let line = command
        .rsplit(' ')
        .next()
        .and_then(script)
        .unwrap_or_default();
    Ok(Some(Server {
        usual_port: 3000,
        // Not a page, which may be missing or have an error that its developer wants to see.
        ready_path: runs_nuxt_dev(line).then_some("/_nuxt/@vite/client"),
        prepare,
        notes,
        ..Server::new("package.json", command)
    }))
}

fn runs_nuxt_dev(script: &str) -> bool {
    let mut starts = ["nuxt dev", "nuxi dev"].into_iter();
    starts.any(|start| script.contains(start))
}

fn manager(package: &Value, dir: &Path) -> &'static str {
    let declared = package["packageManager"].as_str().unwrap_or_default();
    let locks = [
        ("pnpm", "pnpm-lock.yaml"),
        ("yarn", "yarn.lock"),
        ("bun", "bun.lock"),
        ("bun", "bun.lockb"),
    ];
    (locks.into_iter())
        .find(|(name, lock)| declared.starts_with(name) || dir.join(lock).exists())
        .map_or("npm", |(name, _)| name)
}

/// What a script needs and only a build makes. A script of several steps may build by itself.
fn missing_build(script: &str, dir: &Path) -> Option<String> {
    let words = shlex::split(script).filter(|_| !script.contains(['&', ';']))?;
    let known = (BUILDS.iter()).find(|(start, _)| words.windows(2).any(|pair| pair == start));
    let named = words.iter().skip(1).find_map(|word| {
        let folder = word.trim_start_matches("./").split('/').next()?;
        OUTPUT_FOLDERS.into_iter().find(|&name| name == folder)
    });
    let file = known.map(|&(_, file)| file).or(named)?;
    (!dir.join(file).exists()).then(|| file.to_owned())
}
