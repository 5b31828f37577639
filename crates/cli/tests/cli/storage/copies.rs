//! A second repository in the same process, in a store that may lack put-if-absent.

use pgreel_repo::{Compression, Credential, MasterKey, Options, Repository};
use pgreel_store::StoreOptions;
use pgreel_testkit::{Fault, FaultyProxy, Miniature, Minio};
use pgreel_wal::Timeline;

use super::Bucket;

fn options(location: String, variables: Vec<(&str, String)>) -> Options {
    let variables = variables.into_iter().map(|(name, value)| (name.into(), value.into()));
    let store = StoreOptions::default().with_variables(variables);
    Options {
        location: location.parse().unwrap(),
        store,
        credential: None,
        compression: Compression::Zstd,
        jobs: 1,
    }
}

#[test]
fn a_store_without_put_if_absent_takes_a_copy_and_no_other_writer() {
    let (bucket, miniature) = (Bucket::new(), Miniature::get());
    bucket.pgreel.run(miniature.push(0..1)).success();
    let original = Repository::open(&options(bucket.minio.url("repo"), bucket.minio.env())).unwrap();
    let identity = original.clusters().unwrap()[0].identity();

    for (name, fault) in [("ignoring", Fault::IgnoreCondition), ("refusing", Fault::Status(501))] {
        bucket.proxy.inject(move |request| request.header("If-None-Match").map(|_| fault));
        let pgreel = bucket.pgreel.repo(bucket.minio.url(name));
        pgreel.run(["init"]).code(1).stderr_has("supports conditional writes");

        let options = options(bucket.minio.url(name), bucket.proxy.env());
        assert!(original.init_copy(&options).unwrap().has_single_writer());
        let conditions = bucket.proxy.faults_injected();
        let cluster = Repository::open_copy(&options).unwrap().register(identity).unwrap();
        let store =
            |writer| cluster.store_history(Timeline(2), format!("1\t0/F000000\t{writer}\n").as_bytes());
        let stored =
            pgreel_base::parallel::map(0..6, 6, |writer| Ok::<_, ()>(store(writer).is_ok())).unwrap();
        assert_eq!(stored.iter().filter(|&&stored| stored).count(), 1);
        assert_eq!(bucket.proxy.faults_injected(), conditions);

        pgreel.run(["wal", "fetch", "00000002.history", &bucket.path(name)]).success();
        pgreel.run(miniature.push(0..1)).code(1).stderr_has("is a copy that has one writer");
    }
}

#[test]
fn a_copy_has_its_own_store_settings_and_the_originals_key() {
    let minio = Minio::start();
    let proxies = [FaultyProxy::start(&minio), FaultyProxy::start(&minio)];
    let [first, mut second] = [0, 1].map(|n| options(minio.url(&format!("repo{n}")), proxies[n].env()));
    let original = Repository::init(&first, Some((MasterKey::generate(), "open sesame"))).unwrap();
    assert!(!original.init_copy(&second).unwrap().has_single_writer());
    assert!(Repository::open(&second).is_err());
    second.credential = Some(Credential::Passphrase("open sesame".to_owned().into()));
    assert_ne!(Repository::open(&second).unwrap().id(), original.id());
    for (n, proxy) in proxies.iter().enumerate() {
        assert!(proxy.history().iter().all(|(request, _)| request.target.contains(&format!("repo{n}"))));
    }
}
