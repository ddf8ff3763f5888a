//! The built-in connectors' secrets are hidden with no session.

use weir::hide_secrets;

use crate::support::Folder;

#[test]
fn secrets_are_hidden_wherever_they_stand() {
    for text in [
        "'postgres://u:ZZ/ZZ@host/db'",
        "'postgres://u:ZZ Z''Z@host:5432/db'",
        "'postgres://me@corp:ZZ@host/db' 'postgres://u:Z\"Z@host' 'postgres://u:123,ZZ@host'",
        "'https://ZZZ@host/a.csv'",
        "'https://host/a.csv?code=ZZZZZZZZZZZZZZZZZZZZZZZZ'",
        "'https://host/a.csv?X-Amz-Signature=ZZ&jwt=ZZ&access_token_v2=ZZ'",
        "secret_access_key = 'ZZ', 's3.session_token' 'ZZ'",
        "kafka.sasl.password = ZZ, x = 1",
        "'s3.sse_customer_key_base64' = 'ZZ', 'kafka.sasl.oauthbearer.config' = 'a=ZZ', 'fs.s3a.secret.key' 'ZZ'",
        "azure.sas = 'ZZ', gcs.bearer 'ZZ', postgres.passwd = 'ZZ', 'producer.ssl.key.pem' = 'ZZ'",
    ] {
        assert!(!hide_secrets(text).contains('Z'), "{}", hide_secrets(text));
    }
}

#[test]
fn what_only_looks_like_a_secret_is_shown() {
    for text in [
        "'http://host:8080/a@b.csv'",
        "'postgres://u:${env:P}@h/d'",
        "SELECT * FROM s3 JOIN kafka ON s3.key = kafka.key",
        "'s3.aws_skip_signature' = 'true', 'kafka.ssl.key.location' = 'a.pem', 'https://host/a.csv?code=NO&author=me'",
        "'postgres.sslkey' = 'a.pem', 'gcs.application_credentials' = 'a.json'",
    ] {
        assert_eq!(hide_secrets(text), text);
    }
}

#[test]
fn an_error_before_the_first_session_shows_no_secret() {
    let stderr = Folder::new().start(&["run", "postgres://me@corp:sesame@127.0.0.1/db"]).exits(1).stderr();
    assert!(stderr.contains("me@corp") && !stderr.contains("sesame"), "{stderr}");
}
