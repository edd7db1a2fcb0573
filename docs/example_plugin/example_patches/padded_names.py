def install(module, editor):
    def stripping(original):
        def canonicalize_name(name, **options):
            return original(name.strip(), **options)

        return canonicalize_name

    editor.wrap("canonicalize_name", stripping, parameters=("name",))


def probe():
    from packaging.utils import canonicalize_name

    assert canonicalize_name(" Torch ") == "torch", "the spaces were kept"
