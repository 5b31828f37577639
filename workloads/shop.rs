use crate::{Recording, Workload};

/// An application's mix: random UUID keys, text, jsonb, foreign keys, secondary and GIN indexes, updates,
/// deletes and vacuum. The headline corpus, because its data has real entropy.
pub const SHOP: Workload = Workload {
    name: "shop",
    sources: &[include_str!("shop.rs"), SCHEMA, ORDER, SHIP, VISIT],
    prepare: |run| run.script(SCHEMA),
    load,
};

const SCHEMA: &str = include_str!("shop/schema.sql");
const ORDER: &str = include_str!("shop/order.sql");
const SHIP: &str = include_str!("shop/ship.sql");
const VISIT: &str = include_str!("shop/visit.sql");

fn load(run: &mut Recording) {
    for _ in 0..3 {
        run.transactions(20_000, &[(ORDER, 5), (SHIP, 3), (VISIT, 2)]);
        run.sql("delete from event where id % 7 = 0; vacuum analyze");
    }
}
