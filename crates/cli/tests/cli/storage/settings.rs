//! Where the endpoint, the keys and the other settings of a bucket come from.

use std::net::{Ipv4Addr, TcpStream};

use pgreel_testkit::process::Background;
use pgreel_testkit::{Miniature, Minio, Outcome, Pgreel, Run, command, free_port, wait_until};

use super::Bucket;
use crate::support::binary;

/// Passes TLS connections on to a plain port.
const TLS_FRONT: &str = r#"
const [port, upstream] = process.argv.slice(1), read = require("fs").readFileSync;
require("tls").createServer({ key: read("server.key"), cert: read("server.crt") }, client => {
    const store = require("net").connect(upstream, "127.0.0.1");
    client.on("error", () => {}).pipe(store).on("error", () => {}).pipe(client);
}).listen(port, "127.0.0.1");"#;

/// Runs a command that only looks, and fails in any case.
pub(super) fn look(pgreel: &Pgreel) -> Outcome {
    let outcome = pgreel.env("PGREEL_DEBUG", "1").run(["init"]).code(1);
    assert!(!outcome.stderr.contains(Minio::SECRET_KEY) && !outcome.stderr.contains("hush"), "{outcome}");
    outcome
}

#[track_caller]
pub(super) fn assert_reaches(pgreel: &Pgreel) {
    look(pgreel).stderr_has("is a repository already");
}

/// The value of a header in the last request that had it.
pub(super) fn last_header(bucket: &Bucket, name: &str) -> String {
    bucket.proxy.history().iter().rev().find_map(|(request, _)| request.header(name)).unwrap().to_owned()
}

#[test]
fn variables_outrank_the_file_which_outranks_a_profile() {
    let bucket = Bucket::new();
    let (id, secret, port) = (Minio::ACCESS_KEY, Minio::SECRET_KEY, bucket.proxy.port());
    let endpoint = format!("http://127.0.0.1:{port}");
    let keys = format!("aws_access_key_id = {id}\naws_secret_access_key = {secret}\n");
    let wrong = format!("aws_access_key_id = {id}\naws_secret_access_key = hush\n");
    bucket.write(".aws/credentials", &format!("[default]\n{keys}[wrong]\n{wrong}[role]\n{keys}"));
    bucket.write(
        ".aws/config",
        &format!(
            "[default]\nregion = in-profile\nendpoint_url = {endpoint}\n\
             [profile nested]\n{keys}services = mine\n[services mine]\ns3 =\n  endpoint_url = {endpoint}\n\
             [profile wrong]\nendpoint_url = {endpoint}\n[profile role]\nendpoint_url = {endpoint}\nrole_arn = x\n"
        ),
    );
    // Should the keys ever be missed, this makes it an error instead of a search for others.
    let home = binary().env("AWS_EC2_METADATA_DISABLED", "true").env("HOME", bucket.scratch.path());
    let home = home.repo(bucket.minio.url("repo"));
    let signed_for = |region: &str| last_header(&bucket, "authorization").contains(&format!("/{region}/s3/"));
    assert_reaches(&home.env("AWS_ACCESS_KEY_ID", "").env("AWS_SESSION_TOKEN", "of-other-keys"));
    assert!(signed_for("in-profile"));
    assert_reaches(&home.env("AWS_PROFILE", "nested"));
    look(&home.env("AWS_PROFILE", "wrong"))
        .stderr_has("403 SignatureDoesNotMatch")
        .stderr_has("check the credentials");
    look(&home.env("AWS_PROFILE", "role")).stderr_has("does not say who takes the role");
    look(&home.envs(bucket.proxy.env()).env("AWS_PROFILE", "typo")).stderr_has("no AWS profile \"typo\"");

    let file = home.env("PGREEL_CONFIG", bucket.settings_file("region = 'in-file'\nprofile = 'wrong'"));
    assert_reaches(&file);
    assert!(signed_for("in-file"));
    assert_reaches(&file.env("AWS_DEFAULT_REGION", "in-variable"));
    assert!(signed_for("in-variable"));
    look(&file.env("AWS_PROFILE", "wrong")).stderr_has("403");
    look(&file.env("AWS_ACCESS_KEY_ID", id).env("AWS_SECRET_ACCESS_KEY", "hush")).stderr_has("403");
    look(&file.env("AWS_ACCESS_KEY_ID", id)).stderr_has("only one of AWS_ACCESS_KEY_ID and");
    let requests = bucket.proxy.history().len();
    assert_reaches(&file.env("AWS_ENDPOINT_URL", format!("http://127.0.0.1:{}/", bucket.minio.port())));
    assert_eq!(bucket.proxy.history().len(), requests);
    look(&file.env("AWS_ENDPOINT_URL", format!("http://me:hush@127.0.0.1:{port}"))).stderr_has("not a plain");
}

#[test]
fn storage_class_and_encryption_are_asked_for_and_bad_settings_are_named() {
    let (bucket, miniature) = (Bucket::new(), Miniature::get());
    let with =
        |more: &str| binary().envs(bucket.proxy.env()).env("PGREEL_CONFIG", bucket.settings_file(more));
    with("storage_class = 'REDUCED_REDUNDANCY'").run(miniature.push(0..1)).success();
    assert!(bucket.minio.curl("GET", "?list-type=2").succeed().contains("REDUCED_REDUNDANCY"));
    // This MinIO has no key service, and says so.
    with("kms_key = 'mine'").run(miniature.push(1..2)).code(1).stderr_has("501 NotImplemented");
    assert_eq!(last_header(&bucket, "x-amz-server-side-encryption"), "aws:kms");
    assert_eq!(last_header(&bucket, "x-amz-server-side-encryption-aws-kms-key-id"), "mine");
    with("server_side_encryption = 'AES256'").run(miniature.push(1..2)).code(1);
    assert_eq!(last_header(&bucket, "x-amz-server-side-encryption"), "AES256");

    for (setting, message) in [
        ("storage_class = 'DEEP_ARCHIVE'", "cannot be read when they are needed"),
        ("server_side_encryption = 'sse-c'", "\"sse-c\" is not implemented"),
        ("secret_access_key = 'hush'", "did you mean \"secret_access_key_file\""),
        ("ca_file = 'keys/id'", "holds no certificate"),
        ("retry_seconds = -1", "from 0 to 3600"),
    ] {
        look(&with(setting)).stderr_has(message);
    }
}

#[test]
fn https_needs_the_stores_own_ca() {
    let (bucket, miniature, port) = (Bucket::new(), Miniature::get(), free_port());
    bucket.write("openssl.cnf", "[req]\ndistinguished_name = empty\n[empty]\n");
    let certify = |name: &str, more: &str| {
        let args = format!(
            "req -x509 -config openssl.cnf -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 \
             -subj /CN={name} -keyout {name}.key -out {name}.crt {more}"
        );
        command("openssl").current_dir(bucket.scratch.path()).args(args.split_whitespace()).succeed();
    };
    certify("ca", "-addext basicConstraints=critical,CA:true");
    certify("server", "-CA ca.crt -CAkey ca.key -addext subjectAltName=IP:127.0.0.1");
    let mut node = command("node");
    node.current_dir(bucket.scratch.path()).args([
        "--eval",
        TLS_FRONT,
        &port.to_string(),
        &bucket.minio.port().to_string(),
    ]);
    let _front = Background(node.spawn().unwrap());
    wait_until("the front listens", || TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_ok());

    let pgreel = bucket.pgreel.env("AWS_ENDPOINT_URL", format!("127.0.0.1:{port}"));
    look(&pgreel).stderr_has("is not trusted").stderr_has("set ca_file");
    assert_reaches(&pgreel.env("AWS_CA_BUNDLE", bucket.path("ca.crt")));
    assert_reaches(&pgreel.env("SSL_CERT_FILE", bucket.path("ca.crt")));
    let pgreel = pgreel.env("PGREEL_CONFIG", bucket.settings_file("ca_file = '../ca.crt'"));
    pgreel.run(miniature.push(0..1)).success();
    miniature.assert_fetches(&pgreel, 0);
}
