//! Where credentials go, and where they must not.

use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use parking_lot::Mutex;

use super::mock::{Answer, MockS3, serve};
use crate::support::*;

#[test]
fn a_login_from_the_environment_goes_only_to_its_own_store() {
    let mut s3 = MockS3::start();
    s3.put("a.csv", "n\n1\n");
    s3.folder.variables.push(("AWS_SESSION_TOKEN", "my-login".into()));
    let got_token = Arc::new(Mutex::new(false));
    let noted = got_token.clone();
    s3.bend(move |request, _| {
        *noted.lock() |= request.headers.contains_key("x-amz-security-token");
        None
    });
    let own_keys = ", 's3.access_key_id' = 'k', 's3.secret_access_key' = 's'";
    let same_endpoint = format!(", 's3.endpoint' = '{}'", s3.url);
    let other_endpoint = same_endpoint.replace("127.0.0.1", "localhost");
    for (options, is_sent) in [("", true), (&same_endpoint, true), (own_keys, false), (&other_endpoint, false)] {
        assert_eq!(
            s3.rows(&format!("CREATE TABLE t WITH (location = 's3://b/a.csv' {options}); SELECT n FROM t")),
            ["1"]
        );
        assert_eq!(std::mem::take(&mut *got_token.lock()), is_sent, "{options}");
    }
}

#[test]
fn one_azure_account_never_stands_in_for_another() {
    let url = serve(|request| Answer::of_file(request, format!("path\n{}\n", request.path).as_bytes(), usize::MAX));
    let connection = |account: &str| format!("BlobEndpoint={url}/{account};SharedAccessSignature=sig=s");
    let mut folder = Folder::new();
    folder.variables.push(("AZURE_STORAGE_CONNECTION_STRING", connection("north")));
    let read = |account: &str, options: &str| {
        let location = format!("abfss://c@{account}.dfs.core.windows.net/a.csv");
        folder.job(
            &format!("CREATE TABLE t (path STRING) WITH (location = '{location}' {options}); SELECT * FROM t"),
            &[],
        )
    };
    assert_eq!(read("north", "").exits(0).rows(), ["/north/c/a.csv"]);
    read("south", "").fails_with(&["`south`", "`north`"]);
    let options = format!(", 'azure.connection_string' = '{}'", connection("south"));
    assert_eq!(read("south", &options).exits(0).rows(), ["/south/c/a.csv"]);
    read("north", &options).fails_with(&["`south`", "`north`"]);
}

#[test]
fn a_catalog_is_private_and_takes_no_key_of_any_name() {
    let folder = Folder::new();
    let create = |option: &str| {
        let sql = format!("CREATE OR REPLACE TABLE t (n INT) WITH (location = 's3://b/a.csv', {option})");
        folder.job(&sql, &["--warehouse", "w"])
    };
    let refusal = create("'s3.sse_customer_key_base64' = 'open-sesame'").exits(1).stderr();
    assert!(refusal.contains("${env:NAME}") && !refusal.contains("sesame"), "{refusal}");

    let path = folder.path("w/catalog.json");
    let mode_after_write = || {
        create("'s3.skip_signature' = 'true'").exits(0);
        path.metadata().unwrap().permissions().mode() & 0o777
    };
    assert_eq!(mode_after_write(), 0o600);
    for (before, after) in [(0o644, 0o600), (0o660, 0o660)] {
        std::fs::set_permissions(&path, PermissionsExt::from_mode(before)).unwrap();
        assert_eq!(mode_after_write(), after);
    }
}

#[test]
fn a_connection_string_names_its_cloud() {
    let proxy = serve(|request| Answer::of_file(request, format!("url\n{}\n", request.path).as_bytes(), usize::MAX));
    let connection = "DefaultEndpointsProtocol=http;AccountName=north;AccountKey=a2V5;EndpointSuffix=cloud.invalid";
    let sql = format!(
        "CREATE TABLE t (url STRING) WITH (location = 'az://c/a.csv', 'azure.proxy_url' = '{proxy}',
         'azure.connection_string' = '{connection}'); SELECT * FROM t"
    );
    assert_eq!(Folder::new().job(&sql, &[]).exits(0).rows(), ["http://north.blob.cloud.invalid/c/a.csv"]);
}
