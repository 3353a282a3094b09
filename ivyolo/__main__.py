from ivyolo.cli import main

main()
