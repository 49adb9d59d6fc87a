from npalp_jax.cli import main

main()
