//! The JSON schema of zso.toml, from the tables of keys. It serves editors: it knows each key and
//! the types of its value, and leaves the finer rules to `zso check`.

use serde_json::{Map, Value, json};

use super::field::{FieldInfo, ValueType};
use super::keys::{AppKey, KEYS, KeyDefault};
use super::sections::{SECTIONS, SectionType};

/// In draft 7, which editors know best.
pub fn json_schema() -> String {
    let reference = |key: &AppKey| json!({ "$ref": format!("#/definitions/{}", key.name) });
    let table = |keys: Vec<&AppKey>| object(keys.into_iter().map(|key| (key.name, reference(key))));
    let mut app = table(KEYS.iter().collect());
    app["required"] = json!(["command"]);
    app["anyOf"] = json!([{ "required": ["listen"] }, { "required": ["hosts"] }]);
    let defaults = table(KEYS.iter().filter(|key| !key.is_per_app()).collect());

    let mut root = object(SECTIONS.iter().map(|section| {
        let schema = match section.content {
            SectionType::Apps => json!({ "type": "object", "additionalProperties": app }),
            SectionType::Defaults => defaults.clone(),
            SectionType::Include => {
                json!({ "type": ["string", "array"], "items": { "type": "string" } })
            }
            SectionType::Supervisor { fields, .. } => of_fields(fields()),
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

fn of_key(key: &AppKey) -> Value {
    let mut schema = of_kind(key.kind);
    match key.default {
        KeyDefault::Required | KeyDefault::PerApp => return described(schema, &key.usage()),
        // As one would write it: 60 and false, but "0660".
        KeyDefault::Literal(text) => {
            schema["default"] = text.parse().unwrap_or_else(|_| json!(text))
        }
        KeyDefault::Described(_) => {}
    }
    described(schema, &format!("{} {}", key.help, key.usage()))
}

fn of_fields(fields: Vec<FieldInfo>) -> Value {
    let property = |field: FieldInfo| (field.name, described(of_kind(field.kind), &field.usage()));
    object(fields.into_iter().map(property))
}

fn of_kind(kind: ValueType) -> Value {
    let address = json!({ "type": ["string", "integer"] });
    let single = json!({ "type": ["string", "number", "boolean"] });
    match kind {
        ValueType::Command => {
            json!({ "type": ["string", "array"], "items": single, "minItems": 1 })
        }
        ValueType::Addresses => json!({
            "type": ["string", "integer", "array", "object"],
            "items": address,
            "additionalProperties": address,
        }),
        ValueType::Address | ValueType::Text(_) | ValueType::Mode | ValueType::Signal => address,
        ValueType::Hosts | ValueType::Names | ValueType::Networks => {
            json!({ "type": ["string", "array"], "items": { "type": "string" } })
        }
        ValueType::Path => json!({ "type": "string" }),
        ValueType::Variables => json!({ "type": "object", "additionalProperties": single }),
        ValueType::Choice(words) => json!({ "enum": words() }),
        ValueType::Boolean => json!({ "type": "boolean" }),
        ValueType::Port => json!({ "type": ["integer", "string"], "minimum": 1, "maximum": 65535 }),
        ValueType::Count | ValueType::Size => {
            json!({ "type": ["integer", "string"], "minimum": 0 })
        }
        ValueType::Number | ValueType::Duration => {
            json!({ "type": ["number", "string"], "minimum": 0 })
        }
        ValueType::Table(_, fields) => {
            // Text is for "off", which undoes a table of [defaults].
            let mut table = of_fields(fields());
            table["type"] = json!(["object", "string"]);
            table
        }
    }
}
