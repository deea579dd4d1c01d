use super::*;

fn name(text: &str) -> Option<String> {
    Some(text.to_owned())
}

#[test]
fn what_is_ambiguous_is_refused_with_the_cause_and_the_flag() {
    for (text, cause, flag) in [
        (
            r#"{"path":"/a","action":"POST"}"#,
            r#"line 1: no known field holds the method, but `action` is "POST""#,
            "--method-field",
        ),
        (r#"{"path":"/a","msg":"handled POST"}"#, "`msg`", "--method-field"),
        ("path;kind\n/a;\n/b;delete", "line 3", "--method-field"),
        ("path=/a op=PUT", "`op`", "--method-field"),
        ("/a,POST,200", "no header", "--method-field"),
        ("/a POST", "no header", "--method-field"),
        (
            r#"{"uri":"/index.php","request_uri":"/a"}"#,
            r#"`request_uri` gives "/a" but `uri` gives "/index.php""#,
            "--path-field",
        ),
        (r#"{"method":"GET","page":"/a"}"#, "The fields are: method, page", "--path-field"),
        ("page,kind\n/a,GET", "The fields are: kind, page", "--path-field"),
        (r#"{"path":"/a","params":"b=1"}"#, "`params`", "--query-field"),
    ] {
        let error = refusal(text);
        assert!(error.contains(cause) && error.contains(flag), "{text}: {error}");
    }
}

#[test]
fn flags_name_the_fields() {
    let names = FieldNames {
        path: name("in.page"),
        query: name("in.params"),
        method: name("in.kind"),
        time: name("at"),
        status: name("out"),
    };
    let json = r#"{"in":{"page":"/a","params":"?b=1","kind":"HEAD"},"at":1704110400,"out":301,"path":"/c","status":200}
        {"in":{"page":"/write","kind":"POST"}}
        {"in":{"page":"/unknown"}}"#;
    let csv = "In.Page,in.params,in.kind,at,out\n/a,b=1,HEAD,1704110400,301\n/write,,POST,,";
    for text in [json, csv] {
        assert_eq!(requests_with(text, &names), ["HEAD /a?b=1 301"]);
        let log = open_with(text.as_bytes(), &names).0.unwrap();
        assert_eq!(log.looped().next().unwrap().unwrap().time, Some(NOON));
    }
}

#[test]
fn a_named_field_must_exist_and_be_readable() {
    let text = r#"{"path":"/a","when":{"day":"01/02/2024"}}"#;
    let error = refusal_with(text, &FieldNames { status: name("code"), ..FieldNames::default() });
    assert!(
        error.ends_with("--status-field names `code`, but no record has it. The fields are: path, when.day")
    );

    let error = refusal_with(text, &FieldNames { time: name("when.day"), ..FieldNames::default() });
    assert!(error.contains(r#"line 1: --time-field gives "01/02/2024""#), "{error}");
}

#[test]
fn an_unclosed_quote_does_not_fill_the_memory() {
    let error = refusal(&format!("path,method\n\"/a,GET\n{}", "/b,GET\n".repeat(200_000)));
    assert!(error.contains("line 2: the row is over 1 MiB"), "{error}");
}
