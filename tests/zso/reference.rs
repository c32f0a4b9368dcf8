//! The schema, the reference and the example keep up with the keys.

use serde_json::Value;

use crate::rig::Project;

const SCHEMA: &str = include_str!("../../zso.schema.json");
const REFERENCE: &str = include_str!("../../docs/configuration.md");
const EXAMPLE: &str = include_str!("../../zso.toml.example");

fn schema() -> Value {
    serde_json::from_str(&Project::new().zso("schema").succeeds().stdout).unwrap()
}

fn entries(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

#[test]
fn the_committed_schema_is_current() {
    let printed = Project::new().zso("schema").succeeds().stdout;
    assert!(
        printed == SCHEMA,
        "run: cargo run -- schema > zso.schema.json"
    );
}

#[test]
fn the_reference_has_every_key_with_its_default() {
    let schema = schema();
    let row = |name: &str| {
        let start = format!("| `{name}` |");
        let row = REFERENCE.lines().find(|line| line.starts_with(&start));
        row.unwrap_or_else(|| panic!("docs/configuration.md has no row for {name}"))
    };
    for (name, key) in entries(&schema["definitions"]) {
        if let Some(default) = key.get("default") {
            let expected = format!("| `{name}` | `{default}` |");
            assert!(row(name).starts_with(&expected), "{expected}");
        }
        row(name);
    }
    let sections = entries(&schema["properties"]).filter(|(name, _)| *name != "defaults");
    for (table, content) in sections.chain(entries(&schema["definitions"])) {
        for (field, _) in entries(&content["properties"]) {
            row(&format!("{table}.{field}"));
        }
    }
}

#[test]
fn the_example_and_the_reference_hold_valid_files() {
    let blocks = REFERENCE.split("```toml\n").skip(1);
    let blocks = blocks.flat_map(|rest| rest.split("```").next());
    let project = Project::new();
    for text in blocks.filter(|text| text.contains('=')).chain([EXAMPLE]) {
        // Whatever this machine has in /srv is not the test's.
        project.configure(text.replace("\"/srv/", "\"srv/"));
        project.zso("status").exits(3);
    }
}
