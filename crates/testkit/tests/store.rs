//! The object stores start, and each fault does to a client and to the store what it says.

use std::net::TcpStream;

use pgreel_testkit::{Azurite, Fault, FaultyProxy, Minio, Run};

fn between<'a>(text: &'a str, tag: &str) -> Vec<&'a str> {
    text.split(&format!("<{tag}>")).skip(1).filter_map(|rest| rest.split('<').next()).collect()
}

#[test]
fn faults_reach_the_client_and_the_store_as_described() {
    let minio = Minio::start();
    let proxy = FaultyProxy::start(&minio);
    let put = |key: &str| proxy.curl("PUT", key).args(["--data-binary", "0123456789"]).outcome();
    let stored = |key: &str| minio.curl("GET", key).outcome().stdout == "0123456789";

    proxy.script(
        |request| request.method == "PUT",
        &[Fault::Status(503), Fault::DropRequest, Fault::LoseReply],
    );
    put("/a").stderr_has("503");
    assert!(!put("/a").status.success() && !stored("/a"));
    assert!(!put("/a").status.success() && stored("/a"));
    put("/b").success();
    assert!(stored("/b"));

    proxy.inject(|_| Some(Fault::CutBody));
    let cut = proxy.curl("GET", "/a").outcome();
    assert!(!cut.status.success() && cut.stdout == "01234", "{cut}");

    proxy.inject(|_| Some(Fault::ErrorDocument));
    put("/c").success();
    proxy.curl("POST", "/c?uploadId=1").outcome().success().stdout_has("<Code>InternalError</Code>");
    assert_eq!(proxy.faults_injected(), 5);

    let schedule = |seed| {
        proxy.inject_at_random(seed, 0.5, &[Fault::Status(500)]);
        [(); 12].map(|()| proxy.curl("GET", "/a").outcome().status.success())
    };
    assert_eq!(schedule(1), schedule(1));
    assert_ne!(schedule(1), schedule(2));
}

#[test]
fn short_pages_list_everything_once() {
    let minio = Minio::start();
    let proxy = FaultyProxy::start(&minio);
    let keys = ["aaa", "bb/1", "bb/2", "ccc", "dd/1", "eee", "fff"];
    for key in keys {
        minio.curl("PUT", &format!("/{key}")).args(["--data-binary", "x"]).succeed();
    }
    proxy.inject(|_| Some(Fault::ShortList(2)));
    let list = |query: &str| {
        let (mut names, mut token) = (Vec::new(), String::new());
        loop {
            let page = proxy.curl("GET", &format!("?{token}{query}")).succeed();
            let mut found = [between(&page, "Key"), between(&page, "Prefix")].concat();
            found.retain(|name| !name.is_empty());
            found.sort_unstable();
            assert!(found.len() <= 2 && names.len() < keys.len(), "{page}");
            names.extend(found.into_iter().map(str::to_owned));
            match between(&page, "NextContinuationToken").first() {
                Some(next) => token = format!("continuation-token={}&", next.replace('=', "%3D")),
                None => return names,
            }
        }
    };
    assert_eq!(list("list-type=2"), keys);
    assert_eq!(list("delimiter=%2F&list-type=2"), ["aaa", "bb/", "ccc", "dd/", "eee", "fff"]);
}

#[test]
fn azurite_takes_signed_requests_and_ends_on_drop() {
    // Starting it creates the container, with a signed request.
    let azurite = Azurite::start();
    let address = azurite.endpoint().split('/').nth(2).unwrap().to_owned();
    assert!(TcpStream::connect(&address).is_ok());
    drop(azurite);
    assert!(TcpStream::connect(&address).is_err());
}
