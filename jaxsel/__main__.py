from jaxsel.cli import main

main()
