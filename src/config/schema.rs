//! The JSON schema of zso.toml, from the tables of keys. It serves editors: it knows each key and
//! the types of its value, and leaves the finer rules to `zso check`.

use serde_json::{Map, Value, json};

use super::document::{Content, SECTIONS};
use super::keys::{KEYS, Key, Unset};
use super::kind::{About, Kind};

/// In draft 7, which editors know best.
pub fn schema() -> String {
    let reference = |key: &Key| json!({ "$ref": format!("#/definitions/{}", key.name) });
    let table = |keys: Vec<&Key>| object(keys.into_iter().map(|key| (key.name, reference(key))));
    let (required, optional): (Vec<_>, _) =
        KEYS.iter().partition(|key| key.default == Unset::Required);
    let mut app = table(KEYS.iter().collect());
    app["required"] = required.iter().map(|key| key.name).collect();
    let defaults = table(optional);

    let mut root = object(SECTIONS.iter().map(|section| {
        let schema = match section.content {
            Content::Apps => json!({ "type": "object", "additionalProperties": app }),
            Content::Defaults => defaults.clone(),
            Content::Include => {
                json!({ "type": ["string", "array"], "items": { "type": "string" } })
            }
            Content::Supervisor { fields, .. } => of_fields(fields()),
        };
        (section.name, described(schema, section.help))
    }));
    root["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    root["title"] = "zso.toml".into();
    root["definitions"] = KEYS.iter().map(|key| (key.name, of_key(key))).collect();
    format!("{root:#}\n")
}

fn object(properties: impl Iterator<Item = (&'static str, Value)>) -> Value {
    let properties: Map<_, _> = properties
        .map(|(name, schema)| (name.into(), schema))
        .collect();
    json!({ "type": "object", "properties": properties, "additionalProperties": false })
}

fn described(mut schema: Value, text: &str) -> Value {
    schema["description"] = text.into();
    schema
}

fn of_key(key: &Key) -> Value {
    let mut schema = of_kind(key.kind);
    match key.default {
        Unset::Required => return described(schema, &key.usage()),
        // As one would write it: 60 and false, but "0660".
        Unset::Is(text) => schema["default"] = text.parse().unwrap_or_else(|_| json!(text)),
        Unset::Means(_) => {}
    }
    described(schema, &format!("{} {}", key.help, key.usage()))
}

fn of_fields(fields: Vec<About>) -> Value {
    object(fields.into_iter().map(|About { name, kind, help }| {
        let text = format!("{help} Give {}.", kind.forms());
        (name, described(of_kind(kind), &text))
    }))
}

fn of_kind(kind: Kind) -> Value {
    let address = json!({ "type": ["string", "integer"] });
    let single = json!({ "type": ["string", "number", "boolean"] });
    match kind {
        Kind::Command => json!({ "type": ["string", "array"], "items": single, "minItems": 1 }),
        Kind::Addresses => json!({
            "type": ["string", "integer", "array", "object"],
            "items": address,
            "additionalProperties": address,
        }),
        Kind::Address | Kind::Text(_) | Kind::Mode | Kind::Signal => address,
        Kind::Networks => json!({ "type": ["string", "array"], "items": { "type": "string" } }),
        Kind::Path => json!({ "type": "string" }),
        Kind::Variables => json!({ "type": "object", "additionalProperties": single }),
        Kind::Choice(words) => json!({ "enum": words() }),
        Kind::Boolean => json!({ "type": "boolean" }),
        Kind::Port => json!({ "type": ["integer", "string"], "minimum": 1, "maximum": 65535 }),
        Kind::Count | Kind::Size => json!({ "type": ["integer", "string"], "minimum": 0 }),
        Kind::Number | Kind::Duration => json!({ "type": ["number", "string"], "minimum": 0 }),
        Kind::Table(_, fields) => {
            // Text is for "off", which undoes a table of [defaults].
            let mut table = of_fields(fields());
            table["type"] = json!(["object", "string"]);
            table
        }
    }
}
