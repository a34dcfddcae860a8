"""Repositories in S3, Google Cloud Storage and Azure Storage.

    source = BucketRoot(url).discover(config_name)[name]  # from the listing alone
    source = fetch(source, source.remote, holds)  # the same model, in a folder of the cache

`urls` reads an address, `credentials` and `client` reach it, `listing` finds its models, and
`cache` keeps the `copies` that `transfer` downloads and a runtime `holds`. All of it blocks.
This file imports none of them, so that a runtime with no bucket does not pay for them.
"""
