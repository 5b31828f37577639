//! Credentials that are fetched, expire or change. Whatever hands them out is a mock on loopback, and so is the
//! address of the machine's own.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use pgreel_testkit::process::Signal;
use pgreel_testkit::{Fault, Minio, Mock, Pgreel, Receiver};

use super::Bucket;
use super::settings::{assert_reaches, last_header, look};
use crate::support::{binary, mark};
use crate::tail::small_server;

const FAR: &str = "2100-01-01T00:00:00Z";

fn keys_in_json(expiration: &str) -> String {
    let (id, secret) = (Minio::ACCESS_KEY, Minio::SECRET_KEY);
    format!(
        r#"{{"Version": 1, "AccessKeyId": "{id}", "SecretAccessKey": "{secret}", "Expiration": "{expiration}"}}"#
    )
}

/// A program without keys, and the stand-in for the machine's own role, which has none either.
fn without_keys(bucket: &Bucket) -> (Pgreel, Mock) {
    let instance = Mock::start(|_, _| (403, String::new()));
    let pgreel = binary().repo(bucket.minio.url("repo")).env("HOME", bucket.scratch.path());
    let pgreel = pgreel.env("AWS_ENDPOINT_URL", format!("http://127.0.0.1:{}", bucket.proxy.port()));
    (pgreel.env("AWS_EC2_METADATA_SERVICE_ENDPOINT", instance.url()), instance)
}

#[test]
fn half_a_login_never_falls_through_to_the_machines_own_role() {
    let bucket = Bucket::new();
    let (pgreel, instance) = without_keys(&bucket);
    let refusing = Mock::start(|_, _| (401, String::new()));
    let token = bucket.write("token", "hush");
    for (name, value, message) in [
        ("AWS_WEB_IDENTITY_TOKEN_FILE", &*token, "but AWS_ROLE_ARN is not"),
        ("AWS_ROLE_ARN", "arn:role", "but AWS_WEB_IDENTITY_TOKEN_FILE is not"),
        ("AWS_CONTAINER_AUTHORIZATION_TOKEN", "hush", "but AWS_CONTAINER_CREDENTIALS_FULL_URI is not"),
        ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", &token, "but AWS_CONTAINER_CREDENTIALS_FULL_URI is not"),
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "no address", "is not an address"),
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", &refusing.url(), "no credentials: 127.0.0.1"),
        ("AWS_EC2_METADATA_DISABLED", "True", "there are no credentials"),
    ] {
        look(&pgreel.env(name, value)).stderr_has(message);
    }
    let azure = pgreel
        .repo("az://pgreel")
        .env("AZURE_STORAGE_ACCOUNT", "test")
        .env("IDENTITY_ENDPOINT", instance.url());
    let azure =
        azure.env("AZURE_STORAGE_ENDPOINT", refusing.url()).env("AZURE_AUTHORITY_HOST", refusing.url());
    look(&azure.env("AZURE_CLIENT_SECRET", "hush")).stderr_has("the tenant or the client is not");
    look(&azure.env("AZURE_FEDERATED_TOKEN_FILE", &token)).stderr_has("the tenant or the client is not");
    assert_eq!(instance.requests(), 0);

    look(&pgreel).stderr_has("no credentials");
    assert_ne!(instance.requests(), 0);
}

#[test]
fn a_container_and_a_web_identity_log_in() {
    let bucket = Bucket::new();
    let (pgreel, _instance) = without_keys(&bucket);
    let token = bucket.write("token", "a+b\n");
    let agent = Mock::start(|request, _| match (request.target.as_str(), request.header("Authorization")) {
        ("/open", None) | ("/guarded", Some("a+b")) => (200, keys_in_json(FAR)),
        ("/fleeting", None) => (200, keys_in_json("2000-01-01T00:00:00Z")),
        _ => (401, String::new()),
    });
    let at = |path: &str| pgreel.env("AWS_CONTAINER_CREDENTIALS_FULL_URI", agent.url() + path);
    assert_reaches(&at("/open"));
    assert_reaches(&at("/guarded").env("AWS_CONTAINER_AUTHORIZATION_TOKEN", "a+b"));
    assert_reaches(&at("/guarded").env("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", &token));
    // Credentials are kept until their time is up, and no longer.
    at("/open").repo(bucket.minio.url("second")).run(["init"]).success();
    assert_eq!(agent.requests(), 4);
    at("/fleeting").repo(bucket.minio.url("third")).run(["init"]).success();
    assert!(agent.requests() > 5);

    let sts = Mock::start(|_, form| {
        let wanted = ["Action=AssumeRoleWithWebIdentity", "RoleArn=arn%3Arole", "WebIdentityToken=a%2Bb"];
        let (id, secret) = (Minio::ACCESS_KEY, Minio::SECRET_KEY);
        let reply = format!(
            "<R><Credentials><AccessKeyId>{id}</AccessKeyId><SecretAccessKey>{secret}</SecretAccessKey>\
             <Expiration>{FAR}</Expiration></Credentials></R>"
        );
        if wanted.iter().all(|pair| form.split('&').any(|sent| sent == *pair)) {
            (200, reply)
        } else {
            (400, String::new())
        }
    });
    let pod = pgreel.env("AWS_ENDPOINT_URL_STS", sts.url()).env("AWS_WEB_IDENTITY_TOKEN_FILE", &token);
    assert_reaches(&pod.env("AWS_ROLE_ARN", "arn:role"));
    look(&pod.env("AWS_ROLE_ARN", "arn:other")).stderr_has("no credentials").stderr_has("answered 400");
}

#[test]
fn profiles_take_roles_and_run_programs() {
    let bucket = Bucket::new();
    let (pgreel, instance) = without_keys(&bucket);
    let (id, secret, keys) =
        (Minio::ACCESS_KEY, Minio::SECRET_KEY, bucket.write("my keys", &keys_in_json(FAR)));
    let role = "role_arn = arn:aws:iam::1:role/backup";
    let config = format!(
        "[profile process]\ncredential_process = cat \"{keys}\"\n\
         [profile failing]\ncredential_process = false hush\n\
         [profile babbling]\ncredential_process = echo hush\n\
         [profile sso]\nsso_session = office\n\
         [profile role]\n{role}\nsource_profile = process\n\
         [profile own]\n{role}\nsource_profile = own\naws_access_key_id = {id}\naws_secret_access_key = {secret}\n\
         [profile variables]\n{role}\ncredential_source = Environment\n\
         [profile ping]\n{role}\nsource_profile = pong\n[profile pong]\n{role}\nsource_profile = ping\n\
         [profile mfa]\n{role}\nsource_profile = process\nmfa_serial = 1\n"
    );
    bucket.write(".aws/config", &config);
    let wanted = "configure export-credentials --format=process --profile=sso";
    let aws = bucket.write("bin/aws", &format!("#!/bin/sh\n[ \"$*\" = '{wanted}' ] && /bin/cat '{keys}'\n"));
    fs::set_permissions(aws, fs::Permissions::from_mode(0o700)).unwrap();
    let profile = |name| pgreel.env("AWS_PROFILE", name);

    assert_reaches(&profile("process"));
    assert_reaches(&profile("sso").env("PATH", bucket.path("bin")));
    // MinIO's own STS checks the signature, and gives other keys.
    for pgreel in [profile("role"), profile("own"), profile("variables").envs(bucket.proxy.env())] {
        assert_reaches(&pgreel);
        assert!(!last_header(&bucket, "authorization").contains(id));
    }
    look(&profile("failing")).stderr_has("the credential_process of the profile \"failing\" ended with");
    look(&profile("babbling")).stderr_has("did not answer with an AccessKeyId");
    look(&profile("sso").env("PATH", bucket.path("absent"))).stderr_has("cannot be run");
    look(&profile("variables")).stderr_has("a source that has no credentials");
    look(&profile("ping")).stderr_has("is its own source_profile");
    look(&profile("mfa")).stderr_has("mfa_serial");
    assert_eq!(instance.requests(), 0);
}

#[test]
fn synchronous_commits_go_on_once_expired_keys_are_replaced() {
    let bucket = Bucket::new();
    let (pgreel, _instance) = without_keys(&bucket);
    let pgreel = pgreel.env("PGREEL_CONFIG", bucket.settings_file("session_token_file = 'keys/token'"));
    let rotate = || {
        let all = r#"{"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Action": ["s3:*"], "Resource": ["arn:aws:s3:::*"]}]}"#;
        let variables = bucket.minio.env_limited_to(all);
        for (file, (_, value)) in ["token", "secret", "id"].into_iter().zip(variables.iter().rev()) {
            bucket.write(&format!("etc/keys/{file}"), value);
        }
    };
    rotate();
    let server = small_server().start();
    let mut receiver = Receiver::attach(&pgreel, &server);

    let old = last_header(&bucket, "x-amz-security-token");
    bucket.proxy.inject(move |request| {
        (request.header("x-amz-security-token") == Some(&old)).then_some(Fault::ExpiredToken)
    });
    mark(&server, 1);
    receiver.wait_for_log("ExpiredToken");
    rotate();
    receiver.catch_up_with(&server);
    receiver.stop(Signal::SIGTERM);
}

#[test]
fn a_profile_that_is_being_rewritten_is_no_reason_to_act_as_the_machine() {
    let bucket = Bucket::new();
    let (pgreel, instance) = without_keys(&bucket);
    let (id, secret) = (Minio::ACCESS_KEY, Minio::SECRET_KEY);
    let path = bucket.write(
        ".aws/credentials",
        &format!("[default]\naws_access_key_id = {id}\naws_secret_access_key = {secret}\n"),
    );
    // The delay makes the keys old enough to be read again.
    let mut faults = [Fault::Delay(std::time::Duration::from_millis(1100)), Fault::ExpiredToken].into_iter();
    bucket.proxy.inject(move |_| {
        fs::write(&path, "").unwrap();
        faults.next()
    });
    pgreel.repo(bucket.minio.url("second")).run(["init"]).code(1).stderr_has("ExpiredToken");
    assert_eq!(instance.requests(), 0);
}
